"""Takes the AWS calls: logs each, applies the faults, and hands it to our Batch or to moto."""

import io
import json
import socket
import threading
from typing import Any

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response

from . import account, prices, wire
from .batch.api import BatchApi
from .clients import Identities
from .faults import FaultTable
from .records import Call
from .step_functions.executions import Executions
from .wire import AwsError, AwsRequest

_DENIED = {
    "ec2": "UnauthorizedOperation",
    "s3": "AccessDenied",
    "iam": "AccessDenied",
    "sts": "AccessDenied",
}
_THROTTLED = {"batch": "TooManyRequestsException", "ec2": "RequestLimitExceeded", "s3": "SlowDown"}
_VCPU_QUOTA = 4096


class Gateway:
    def __init__(
        self, identities: Identities, faults: FaultTable, batch: BatchApi, executions: Executions
    ) -> None:
        self.calls: list[Call] = []
        self._identities = identities
        self._faults = faults
        self._batch = batch
        self._executions = executions
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._dynamodb_lock = threading.Lock()

    def handle(self, request: Request) -> Response:
        aws = wire.parse(request)
        try:
            call = self._admit(aws)
            response = self._dispatch(request, aws, call)
        except AwsError as error:
            # A client that is still sending would see a broken pipe in place of the error.
            request.get_data()
            return wire.error_response(request, aws.service, error)
        if self._faults.take("lose_reply", call.name, call.role or ""):
            request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return response

    def _admit(self, aws: AwsRequest) -> Call:
        identity = self._identities.find(aws.access_key)
        if identity is None:
            message = "These credentials are not this sandbox's. Use the ones in its environment."
            raise AwsError("UnrecognizedClientException", message, 403)
        call = Call(aws.service, aws.action, identity.role, identity.job_id, aws.resource)
        self.calls.append(call)
        if self._faults.take("throttle", call.name, call.role or ""):
            raise AwsError(_THROTTLED.get(call.service, "ThrottlingException"), "Too Many Requests", 429)
        if self._faults.take("deny", call.name, call.role or ""):
            caller = call.role or f"arn:aws:iam::{account.ACCOUNT_ID}:user/sandbox"
            resource = call.resource or "*"
            message = f"User: {caller} is not authorized to perform: {call.name} on resource: {resource}"
            raise AwsError(_DENIED.get(call.service, "AccessDeniedException"), message, 403)
        return call

    def _dispatch(self, request: Request, aws: AwsRequest, call: Call) -> Response:
        if aws.service == "batch":
            if self._faults.take("empty", call.name, call.role or ""):
                return wire.json_response({"jobs": []})
            if (reply := self._batch.handle(aws)) is not None:
                return wire.json_response(reply)
            if aws.action in ("DescribeJobQueues", "DescribeComputeEnvironments"):
                response = self._ask_moto(request, aws)
                response.set_data(json.dumps(json.loads(response.get_data(), object_hook=self._invalidate)))
                return response
        if call.name == "servicequotas:GetServiceQuota" and aws.parameters.get("ServiceCode") == "ec2":
            fault = self._faults.take("quota", aws.parameters["QuotaCode"])
            value = fault.value if fault else _VCPU_QUOTA
            return wire.json_response({"Quota": aws.parameters | {"Value": value}})
        if call.name == "pricing:GetProducts":
            return wire.json_response(prices.products(aws.parameters))
        if aws.service == "states":
            self._executions.load()
        if aws.service == "dynamodb":
            # moto's updates are not atomic, and a foreach's tasks all add to one set.
            with self._dynamodb_lock:
                response = self._ask_moto(request, aws)
            response.set_data(json.dumps(json.loads(response.get_data() or "{}", object_hook=_disorder_sets)))
            response.headers.pop("x-amz-crc32", None)
            return response
        return self._ask_moto(request, aws)

    def _invalidate(self, described: dict[str, Any]) -> dict[str, Any]:
        name = described.get("jobQueueName") or described.get("computeEnvironmentName")
        if name and self._faults.take("invalid", name):
            described |= {"status": "INVALID", "statusReason": "CLIENT_ERROR - Access denied"}
        return described

    def _ask_moto(self, request: Request, aws: AwsRequest) -> Response:
        environ = dict(request.environ)
        if aws.service != "s3":
            # Naming the action has consumed the body.
            environ["wsgi.input"] = io.BytesIO(request.get_data())
        return Response.from_app(self._moto, environ, buffered=True)


def _disorder_sets(value: dict[str, Any]) -> dict[str, Any]:
    """AWS promises no order in a set. Descending is never the order hoped for, as a shuffle can be."""
    for kind, members in value.items():
        if kind in ("SS", "NS", "BS") and isinstance(members, list):
            members.sort(reverse=True)
    return value
