"""Clients of an S3 that moto plays on loopback."""

import functools
import io
import os

import boto3
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from urllib3 import HTTPResponse

from metaflow_extensions.multinode.storage.outages import CLIENT_CONFIG

BUCKET = "checkpoints"


@functools.cache
def _session():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    return boto3.Session("fake", "fake", region_name="us-east-1")


@functools.cache
def connect(endpoint):
    return _session().client("s3", endpoint_url=endpoint, config=Config(proxies={}))


def patient_client(endpoint, patience, fault):
    """`fault(request)` raises, gives the status and code of S3's reply, or gives None to let it through."""

    def intercept(request, **_):
        if reply := fault(request):
            body = io.BytesIO(f"<Error><Code>{reply[1]}</Code></Error>".encode())
            return AWSResponse(request.url, reply[0], {}, HTTPResponse(body, preload_content=False))

    client = _session().client("s3", endpoint_url=endpoint, config=Config(proxies={}, **CLIENT_CONFIG))
    client.meta.events.register("before-send.s3", intercept)
    return patience.lend_to(client)
