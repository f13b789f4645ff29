"""The sandbox's process. Reads its options as a line of JSON, answers with its addresses, and serves."""

import gc
import json
import logging
import os
import shutil
import socket
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from urllib.parse import urlsplit

from moto.moto_server.werkzeug_app import MotoRequestHandler
from werkzeug import Request, Response
from werkzeug.serving import make_server

from . import account, environment, moto_infra
from .batch.api import BatchApi
from .batch.scheduler import Scheduler
from .clients import ClientFactory, Identities
from .containers.agent import TASK_METADATA_PATH, Agent
from .containers.image import Images
from .containers.network import Loopback, Namespaces, Network
from .control import Control
from .environment import METADATA_PATH
from .faults import FaultTable
from .gateway import Gateway
from .metadata_service import MetadataService
from .provision import provision
from .records import SandboxError
from .remote import CONTROL_PATH
from .step_functions.executions import Executions
from .wire import json_response


class Router:
    """Sorts the requests: for another host, for the sandbox itself, or for AWS."""

    def __init__(self, hosts: Collection[str], user_key: str, gateway: Gateway, control: Control) -> None:
        self._hosts = hosts
        self._user_key = user_key
        self._gateway = gateway
        self._control = control
        self._metadata = MetadataService()

    def __call__(self, request: Request) -> Response:
        target = request.environ["REQUEST_URI"]
        if request.method == "CONNECT" or not self._is_ours(target):
            self._control.blocked.append(f"{request.method} {target}")
            return Response("Nothing outside the sandbox can be reached from it.\n", 403)
        if request.path.startswith(CONTROL_PATH):
            return self._call_control(request)
        if request.path.startswith(METADATA_PATH):
            return self._metadata.handle(request, request.path.removeprefix(METADATA_PATH))
        if request.path.startswith(TASK_METADATA_PATH):
            region, _, stream = request.path.removeprefix(TASK_METADATA_PATH).partition("/")
            options = {"awslogs-group": account.LOG_GROUP, "awslogs-region": region, "awslogs-stream": stream}
            return json_response({"LogDriver": "awslogs", "LogOptions": options})
        return self._gateway.handle(request)

    def _is_ours(self, target: str) -> bool:
        # Only a request to a proxy names a host. S3 Control puts the account id in front of ours.
        host = None if target.startswith("/") else urlsplit(target).hostname
        return host is None or host.removeprefix(f"{account.ACCOUNT_ID}.") in self._hosts

    def _call_control(self, request: Request) -> Response:
        if request.headers.get("Authorization") != self._user_key:
            return Response("These credentials are not this sandbox's.", 403)
        method = getattr(self._control, request.path.removeprefix(CONTROL_PATH))
        try:
            return json_response(method(**json.loads(request.get_data())))
        except TimeoutError as error:
            return Response(str(error), 408)
        except SandboxError as error:
            return Response(str(error), 400)


def main() -> None:
    options = json.loads(sys.stdin.readline())
    folder, user_key = Path(options["folder"]), options["access_key"]
    # Nobody reads standard output after the addresses, and moto prints.
    report, sys.stdout = sys.stdout, sys.stderr
    # moto's many modules never become garbage, and walking them takes time from the containers.
    gc.freeze()
    gc.set_threshold(100_000)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)

    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
    network: Network = Namespaces() if options["network_namespaces"] else Loopback(listener)
    # Any client that moto makes for itself stays inside too.
    os.environ.update(environment.aws_variables(endpoint, user_key, account.REGION))
    # Loading AWS's managed policies takes seconds, and only a user's own stack attaches them.
    os.environ["MOTO_IAM_LOAD_MANAGED_POLICIES"] = str(not options["provision"]).lower()
    moto_infra.install()

    faults, identities, images = FaultTable(), Identities(user_key), Images(folder / "images")
    agent = Agent(folder / "jobs", images, network, identities)
    scheduler = Scheduler(agent, faults, options["stop_wait"])
    batch = BatchApi(scheduler, faults)
    clients = ClientFactory(endpoint)
    executions = Executions(clients, identities, scheduler.has_ended)
    gateway = Gateway(identities, faults, batch, executions)
    control = Control(identities, faults, images, scheduler, batch, gateway, executions)
    listeners = {listener, network.listener}
    router = Router({each.getsockname()[0] for each in listeners}, user_key, gateway, control)
    for each in listeners:
        _serve(each, router)
    if options["provision"]:
        provision(lambda service: clients.client(service, user_key))
        gateway.calls.clear()

    print(json.dumps({"endpoint": endpoint, "container_endpoint": agent.endpoint}), file=report, flush=True)
    sys.stdin.readline()
    control.reset()
    shutil.rmtree(folder, ignore_errors=True)
    # The interpreter would wait for the threads of moto's state machines.
    os._exit(0)


def _serve(listener: socket.socket, router: Router) -> None:
    host, port = listener.getsockname()
    application = Request.application(lambda request: router(request))
    server = make_server(
        host, port, application, threaded=True, request_handler=MotoRequestHandler, fd=listener.fileno()
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()


if __name__ == "__main__":
    try:
        main()
    except SandboxError as error:
        sys.exit(str(error))
