"""The client's end of the server's control API."""

import http.client
import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from .records import SandboxError

CONTROL_PATH = "/_sandbox/control/"


@dataclass(frozen=True)
class Remote:
    """Calls the methods of `control.Control` in the server's process."""

    endpoint: str
    access_key: str

    def __call__(self, method: str, /, **arguments: Any) -> Any:
        connection = http.client.HTTPConnection(urlsplit(self.endpoint).netloc)
        try:
            headers = {"Authorization": self.access_key}
            connection.request("POST", CONTROL_PATH + method, json.dumps(arguments), headers)
            reply = connection.getresponse()
            body = reply.read().decode()
        except OSError as error:
            raise SandboxError(f"The sandbox at {self.endpoint} does not answer: {error}") from error
        finally:
            connection.close()
        if reply.status == http.HTTPStatus.REQUEST_TIMEOUT:
            raise TimeoutError(body)
        if reply.status != http.HTTPStatus.OK:
            raise SandboxError(body)
        return json.loads(body)
