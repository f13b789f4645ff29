"""Sorts the server's requests: for another host, for the sandbox itself, or for AWS."""

import json
from collections.abc import Collection
from urllib.parse import urlsplit

from werkzeug import Request, Response

from . import account
from .containers.launcher import TASK_METADATA_PATH
from .control import Control
from .environment import METADATA_PATH
from .gateway import Gateway
from .metadata_service import MetadataService
from .records import SandboxError
from .remote import CONTROL_PATH
from .wire import json_response


class Router:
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
