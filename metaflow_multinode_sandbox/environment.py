"""The environment variables that point a process at the sandbox and at nothing else."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from . import account

METADATA_PATH = "/_sandbox/metadata"
# Holds the endpoint, and tells a command that it runs inside a sandbox.
INSIDE = "METAFLOW_SANDBOX_ENDPOINT"

# These say who runs a flow and how, but not where.
_KEPT = ("METAFLOW_USER", "METAFLOW_DEBUG_", "METAFLOW_RUN_", "METAFLOW_FLOW_", "METAFLOW_MULTINODE_")


def scrub(environ: Mapping[str, str]) -> dict[str, str]:
    """Drop the credentials, profiles, endpoints and proxies that could lead to a real account."""
    return {
        name: value
        for name, value in environ.items()
        if name.startswith(_KEPT)
        or not (name.startswith(("AWS_", "METAFLOW_", "MOTO_", "ECS_")) or name.lower().endswith("_proxy"))
    }


def aws_variables(endpoint: str, access_key: str, region: str, direct: str = "") -> dict[str, str]:
    """Send AWS calls to `endpoint`, and other HTTP too, except to loopback and to `direct`."""
    # Metaflow asks the EC2 metadata address with `requests`, which only a proxy can divert.
    proxies = {
        "http_proxy": endpoint,
        "https_proxy": endpoint,
        "no_proxy": ",".join(filter(None, ["127.0.0.1", "localhost", direct])),
    }
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": access_key,
        "AWS_SECRET_ACCESS_KEY": "sandbox",
        "AWS_REGION": region,
        "AWS_DEFAULT_REGION": region,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "BOTO_CONFIG": os.devnull,
        # This S3 is one process, so further workers would add nothing but their start-up.
        "METAFLOW_S3_WORKER_COUNT": "1",
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
    }


def metaflow_variables(home: Path, provisioned: bool) -> dict[str, str]:
    """Metaflow's configuration, with an empty folder in place of the user's profiles."""
    variables = {"METAFLOW_HOME": str(home), "METAFLOW_MULTINODE_REHEARSAL": "1"}
    # Metaflow refuses to run for a user whom it cannot name, and does not count root.
    names = {os.environ.get(name) for name in ("METAFLOW_USER", "SUDO_USER", "USERNAME", "USER")}
    if names <= {None, "", "root"}:
        variables["METAFLOW_USER"] = "sandbox"
    if not provisioned:
        return variables
    return variables | {
        "METAFLOW_DEFAULT_DATASTORE": "s3",
        "METAFLOW_DATASTORE_SYSROOT_S3": f"s3://{account.BUCKET}/metaflow",
        "METAFLOW_DATATOOLS_S3ROOT": f"s3://{account.BUCKET}/data",
        "METAFLOW_BATCH_JOB_QUEUE": account.CPU_QUEUE,
        "METAFLOW_BATCH_CONTAINER_IMAGE": account.IMAGE,
        "METAFLOW_ECS_S3_ACCESS_IAM_ROLE": account.JOB_ROLE,
        "METAFLOW_SFN_IAM_ROLE": account.STEP_FUNCTIONS_ROLE,
        "METAFLOW_SFN_DYNAMO_DB_TABLE": account.TABLE,
        "METAFLOW_EVENTS_SFN_ACCESS_IAM_ROLE": account.EVENTS_ROLE,
        "METAFLOW_MULTINODE_QUEUES": json.dumps(account.GPU_QUEUES),
    }


def metadata_variables(service: bool, endpoint: str, container_endpoint: str) -> dict[str, str]:
    """Choose between local metadata and the sandbox's metadata service."""
    if not service:
        return {"METAFLOW_DEFAULT_METADATA": "local"}
    return {
        "METAFLOW_DEFAULT_METADATA": "service",
        "METAFLOW_SERVICE_URL": endpoint + METADATA_PATH,
        "METAFLOW_SERVICE_INTERNAL_URL": container_endpoint + METADATA_PATH,
    }
