"""A launcher's calls to the API server, as plain JSON and with errors in plain words."""

import json
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any

from urllib3.exceptions import HTTPError

from ... import internals
from ...gang.errors import GangError
from ...gang.plain import Json
from ..interface import Unavailable

# All that a launcher must be able to do. infra/kubernetes/role.yaml grants it.
PERMISSIONS = {
    "jobs": ("create", "get", "list", "patch", "delete"),
    "pods": ("list", "delete"),
    "events": ("list",),
    "networkpolicies": ("create", "patch"),
}
GROUPS = {"jobs": "batch", "networkpolicies": "networking.k8s.io"}
CALL_SECONDS = 30
BUSY = (429, *range(500, 600))


class Refused(GangError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes says: {message.rstrip('.')}")
        self.status = status


class KubernetesApi:
    """The client library's typed calls differ between its releases, so this makes plain requests."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.now = 0.0  # by the server's clock, at its last reply

    @property
    def server(self) -> str:
        return str(self._client.configuration.host)

    def reconnect(self) -> None:
        vars(self).pop("_client", None)

    def call(self, method: str, path: str, body: Json | None = None, /, **query: str) -> Json:
        from kubernetes.client import ApiException

        try:
            reply = self._client.request(
                method,
                path,
                body,
                query_params=list(query.items()),
                content_type="application/merge-patch+json" if method == "PATCH" else "application/json",
                serialize=False,
                _request_timeout=CALL_SECONDS,
            )
            answer: Json = json.loads(reply.data)
        except ApiException as error:
            raise self._explain(error) from None
        except (HTTPError, ValueError) as error:
            raise Unavailable(f"{self.server} does not answer: {getattr(error, 'reason', error)}") from None
        self.now = parsedate_to_datetime(reply.headers["Date"]).timestamp()
        return answer

    def seconds_since(self, timestamp: str) -> float:
        return self.now - datetime.strptime(timestamp, "%Y-%m-%dT%H:%M:%S%z").timestamp()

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

    def _explain(self, error: Any) -> GangError:
        if error.status == 401:
            return Unavailable(f"{self.server} does not accept your credentials. Sign in again")
        # A proxy's 404 must not be taken for the server's word that a Job is gone.
        with suppress(ValueError, TypeError, KeyError):
            if (status := json.loads(error.body))["kind"] == "Status" and error.status not in BUSY:
                return Refused(error.status, status["message"])
        return Unavailable(f"{self.server} answered {error.status}: {str(error.body or error.reason)[:300]}")

    @cached_property
    def _client(self) -> Any:
        from kubernetes.config import ConfigException
        from kubernetes.dynamic import DynamicClient

        try:
            return DynamicClient(internals.kubernetes_client(), discoverer=lambda *_: None)
        except ConfigException as error:
            raise GangError(f"no Kubernetes cluster is configured ({error}). Set KUBECONFIG") from None
