"""Runs as `python -c THIS ORDER_URL ARGUMENTS`: unpacks the run's code, and becomes the machine's agent."""

# ruff: noqa: E402
import sys

sys.path[:] = filter(None, sys.path)  # A file in the working directory must not hide a module.

import io
import json
import os
import tarfile
import tempfile


def read(url: str) -> bytes:
    try:
        if not url.startswith("s3://"):
            with open(url, "rb") as file:
                return file.read()
        import boto3
        from botocore.config import Config

        endpoint, config = os.environ.get("METAFLOW_S3_ENDPOINT_URL"), Config(connect_timeout=10)
        verify = os.environ.get("METAFLOW_S3_VERIFY_CERTIFICATE")
        s3 = boto3.client("s3", endpoint_url=endpoint or None, verify=verify or None, config=config)
        bucket, key = url[len("s3://") :].split("/", 1)
        return bytes(s3.get_object(Bucket=bucket, Key=key)["Body"].read())
    except Exception as error:
        sys.exit(
            f"it cannot read the datastore: {error}. A gang needs one that all its machines reach: S3, with "
            "credentials on each, or a shared file system that has the same path on all. Start the run in a "
            "folder on that, or set METAFLOW_DATASTORE_SYSROOT_LOCAL"
        )


order = json.loads(read(sys.argv[1]))["value"]
if order:
    package, home = read(order["package"]["url"]), tempfile.mkdtemp(prefix="multinode-code-")
    with tarfile.open(fileobj=io.BytesIO(package)) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(home)
    for name, value in order["variables"].items():
        rest = "" if name.endswith(":") else os.environ.get(name)
        os.environ[name.rstrip(":")] = value.replace("$HERE", home) + (f":{rest}" if rest else "")
    os.chdir(home)
    with open(".order.json", "w") as note:
        json.dump(order, note)
    os.execv(sys.executable, [sys.executable, "-m", order["agent"], *sys.argv[2:]])
