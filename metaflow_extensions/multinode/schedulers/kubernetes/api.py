"""A launcher's calls to the API server, as plain JSON and with errors in plain words."""

import json
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlencode

from urllib3.exceptions import HTTPError

from ... import internals
from ...gang.errors import GangError
from ..interface import Json, Unavailable

# All that a launcher does. infra/kubernetes/role.yaml grants it.
PERMISSIONS = {
    "jobs": ("create", "get", "list", "patch", "delete"),
    "pods": ("list", "delete"),
    "events": ("list",),
    "networkpolicies": ("create", "patch"),
}
GROUPS = {"jobs": "batch", "networkpolicies": "networking.k8s.io"}
CALL_SECONDS = 30.0


class Refused(GangError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes says: {message.rstrip('.')}")
        self.status = status


class KubernetesApi:
    """The client library finds the cluster and signs in. Its typed calls differ between its releases."""

    def __init__(self, namespace: str) -> None:
        self.namespace, self._client = namespace, _connect()
        self.server: str = self._client.configuration.host
        self.now = 0.0  # by the server's clock, at its last reply

    def call(self, method: str, path: str, body: Json | None = None, /, **query: str) -> Json:
        reply = self._send(method, path, body, query)
        if reply.status == 401:
            self._client = _connect()  # A token or a certificate may have been renewed since.
            reply = self._send(method, path, body, query)
        if reply.status == 429 or reply.status >= 500:
            raise Unavailable(
                f"Kubernetes answered {reply.status}: {reply.data[:300].decode(errors='replace')}"
            )
        if reply.status == 401:
            raise Unavailable(f"{self.server} does not accept your credentials. Sign in again")
        answer: Json = json.loads(reply.data)
        if reply.status >= 400:
            raise Refused(reply.status, answer["message"])
        self.now = parsedate_to_datetime(reply.headers["Date"]).timestamp()
        return answer

    def create(self, kind: str, manifest: Json, **query: str) -> bool:
        """False if it exists."""
        return self._unless(409, "POST", self._path(kind), manifest, **query) is not None

    def create_or_update(self, kind: str, manifest: Json) -> None:
        if not self.create(kind, manifest):
            self.call("PATCH", self._path(kind, manifest["metadata"]["name"]), manifest)

    def job(self, name: str) -> Json | None:
        return self._unless(404, "GET", self._path("jobs", name))

    def set_deadline(self, name: str, seconds: int) -> None:
        self._unless(404, "PATCH", self._path("jobs", name), {"spec": {"activeDeadlineSeconds": seconds}})

    def find(self, kind: str, **selectors: str) -> list[Json]:
        return list(self.call("GET", self._path(kind), **selectors)["items"])

    def delete(self, kind: str, name: str, **query: str) -> None:
        # Without a policy, a Job's pods would stay.
        self._unless(404, "DELETE", self._path(kind, name), propagationPolicy="Background", **query)

    def missing_permissions(self) -> list[str]:
        def is_allowed(kind: str, verb: str) -> bool:
            what = {
                "namespace": self.namespace,
                "group": GROUPS.get(kind, ""),
                "resource": kind,
                "verb": verb,
            }
            path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
            return bool(self.call("POST", path, {"spec": {"resourceAttributes": what}})["status"]["allowed"])

        wanted = ((kind, verb) for kind, verbs in PERMISSIONS.items() for verb in verbs)
        return [f"{verb} {kind}" for kind, verb in wanted if not is_allowed(kind, verb)]

    def _path(self, kind: str, *name: str) -> str:
        root = f"/apis/{group}/v1" if (group := GROUPS.get(kind)) else "/api/v1"
        return "/".join([root, "namespaces", self.namespace, kind, *name])

    def _unless(
        self, status: int, method: str, path: str, body: Json | None = None, /, **query: str
    ) -> Json | None:
        try:
            return self.call(method, path, body, **query)
        except Refused as refusal:
            if refusal.status != status:
                raise
            return None

    def _send(self, method: str, path: str, body: Json | None, query: dict[str, str]) -> Any:
        headers = {each["key"]: each["value"] for each in self._client.configuration.auth_settings().values()}
        headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            return self._client.rest_client.pool_manager.urlopen(
                method,
                f"{self.server}{path}?{urlencode(query)}",
                body=body and json.dumps(body),
                headers=headers,
                timeout=CALL_SECONDS,
                retries=1,
            )
        except HTTPError as error:
            raise Unavailable(f"{self.server} does not answer: {getattr(error, 'reason', error)}") from None


def _connect() -> Any:
    from kubernetes.config import ConfigException

    try:
        return internals.kubernetes_client()
    except ConfigException as error:
        raise GangError(f"no Kubernetes cluster is configured ({error}). Set KUBECONFIG") from None
