"""The sandbox's process. Reads its options as a line of JSON, answers with its addresses, and serves."""

import gc
import json
import logging
import os
import shutil
import socket
import sys
import threading
from pathlib import Path

from moto.moto_server.werkzeug_app import MotoRequestHandler
from werkzeug import Request
from werkzeug.serving import make_server

from . import account, environment, moto_infra
from .batch.api import BatchApi
from .batch.scheduler import Scheduler
from .clients import ClientFactory, Identities
from .containers.image import Images
from .containers.launcher import Launcher
from .containers.network import Loopback, Namespaces, Network
from .control import Control
from .fault_table import FaultTable
from .gateway import Gateway
from .provision import provision
from .records import SandboxError
from .router import Router
from .step_functions.executions import Executions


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
    launcher = Launcher(folder / "jobs", images, network, identities)
    scheduler = Scheduler(launcher, faults, options["stop_wait"])
    batch = BatchApi(scheduler, faults)
    clients = ClientFactory(endpoint)
    executions = Executions(clients, identities)
    gateway = Gateway(identities, faults, batch, executions)
    control = Control(identities, faults, images, scheduler, batch, gateway, executions)
    listeners = {listener, network.listener}
    router = Router({each.getsockname()[0] for each in listeners}, user_key, gateway, control)
    for each in listeners:
        _serve(each, router)
    if options["provision"]:
        provision(lambda service: clients.client(service, user_key))
        gateway.calls.clear()

    print(
        json.dumps({"endpoint": endpoint, "container_endpoint": launcher.endpoint}), file=report, flush=True
    )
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
