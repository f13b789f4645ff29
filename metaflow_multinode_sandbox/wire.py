"""AWS's protocols, as far as naming a request and refusing it take."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

import botocore.session
from werkzeug import Request, Response

from . import account
from .records import Json

_SCOPE = re.compile(r"Credential=(\w+)/\d+/([\w-]+)/([\w-]+)/")
_RESOURCE_FIELDS = (
    *("jobQueue", "jobId", "jobDefinitionName", "jobDefinition", "TableName", "logGroupName"),
    *("stateMachineArn", "executionArn", "SecretId", "RoleName", "Rule", "Name", "name"),
)
_S3_VERBS = {"GET": "Get", "HEAD": "Head", "PUT": "Put", "POST": "Post", "DELETE": "Delete"}


class AwsError(Exception):
    def __init__(self, code: str, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


@dataclass(frozen=True)
class AwsRequest:
    access_key: str
    region: str
    service: str
    action: str
    resource: str | None
    parameters: Json


def parse(request: Request) -> AwsRequest:
    """Name the caller and the action. Signatures are not checked."""
    signed = _SCOPE.search(request.headers.get("Authorization") or unquote(request.query_string))
    key, region, service = (
        signed.groups() if signed else (request.args.get("AWSAccessKeyId", ""), account.REGION, "s3")
    )
    if service == "s3":
        return AwsRequest(key, region, service, _s3_action(request), f"arn:aws:s3:::{request.path[1:]}", {})
    parameters: Json = {}
    if _is_query(request):
        parameters = dict(parse_qsl(request.get_data(as_text=True)))
    else:
        with suppress(ValueError, TypeError):
            parameters = dict(json.loads(request.get_data()))
    action = request.headers.get("X-Amz-Target", "").rpartition(".")[2] or parameters.get("Action")
    resource = next((parameters[field] for field in _RESOURCE_FIELDS if field in parameters), None)
    if service == "batch":
        _, _, operation, *tagged = request.path.split("/", 3)
        action = _batch_actions().get((request.method, operation))
        if tagged:
            resource = tagged[0]
            parameters |= {"resourceArn": resource, "tagKeys": request.args.getlist("tagKeys")}
    return AwsRequest(key, region, service, action or request.path, resource, parameters)


def json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, content_type="application/json")


def error_response(request: Request, service: str, error: AwsError) -> Response:
    """Render an error in the protocol of the service."""
    xml = f"<Error><Code>{error.code}</Code><Message>{escape(str(error))}</Message></Error>"
    if service == "ec2":
        xml = f"<Response><Errors>{xml}</Errors></Response>"
    elif _is_query(request) and service != "s3":
        xml = f"<ErrorResponse>{xml}</ErrorResponse>"
    elif service != "s3":
        response = json_response({"__type": error.code, "message": str(error)}, error.status)
        response.headers["x-amzn-ErrorType"] = error.code
        response.headers["x-amzn-RequestId"] = "sandbox"
        return response
    return Response(xml, error.status, content_type="text/xml")


def _is_query(request: Request) -> bool:
    return request.mimetype == "application/x-www-form-urlencoded"


@cache
def _batch_actions() -> dict[tuple[str, str], str]:
    model = botocore.session.Session().get_service_model("batch")
    routes = {name: model.operation_model(name).http for name in model.operation_names}
    return {(http["method"], http["requestUri"].split("/")[2]): name for name, http in routes.items()}


def _s3_action(request: Request) -> str:
    bucket, _, key = request.path[1:].partition("/")
    verb, query = _S3_VERBS.get(request.method, request.method), request.args
    if not bucket:
        return "ListBuckets"
    if "uploads" in query:
        return "CreateMultipartUpload" if key else "ListMultipartUploads"
    if "uploadId" in query:
        ends = {"Post": "CompleteMultipartUpload", "Delete": "AbortMultipartUpload", "Get": "ListParts"}
        return ends.get(verb, "UploadPart")
    if "delete" in query:
        return "DeleteObjects"
    # A parameter with no value names a part of the resource, as in `?tagging`.
    part = "".join(name.capitalize() for name, value in query.items() if not value and name != "prefix")
    if key:
        return "CopyObject" if "x-amz-copy-source" in request.headers else f"{verb}Object{part}"
    if "list-type" in query:
        return "ListObjectsV2"
    name = f"{verb}Bucket{part}"
    return {"GetBucket": "ListObjects", "PutBucket": "CreateBucket"}.get(name, name)
