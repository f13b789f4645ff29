"""Network namespaces with no way out: a slow link, and a real S3 server."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

from .trial import Trial, trial

S3_PORT = 8333


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[str]]:
    names = [f"multinode-bench-{os.getpid()}-{i}" for i in range(count)]
    with contextlib.ExitStack() as undo:
        for host in names:
            _run(f"ip netns add {host}")
            undo.callback(_run, f"ip netns delete {host}")
            _run(f"ip -n {host} link set lo up")
        yield names


@contextlib.contextmanager
def slow_link() -> Iterator[list[str]]:
    with hosts(2) as ends:
        _run(f"ip -n {ends[0]} link add eth0 type veth peer name eth0 netns {ends[1]}")
        for i, host in enumerate(ends):
            _run(f"ip -n {host} address add 10.0.0.{i + 1}/24 dev eth0")
            _run(f"ip -n {host} link set eth0 up")
            _run(f"tc -n {host} qdisc add dev eth0 root tbf rate 200mbit burst 256kb latency 100ms")
        yield ends


def has_s3() -> bool:
    if not (found := bool(os.geteuid() == 0 and shutil.which("weed") and shutil.which("aws"))):
        print("S3 is left out: it needs root, and conda-forge's seaweedfs and awscli on PATH")
    return found


@contextlib.contextmanager
def flow_on_s3(flow: str, *, watch_logs: bool = False, **settings: object) -> Iterator[Trial]:
    """The flow, started with its datastore on a SeaweedFS of its own."""
    endpoint = f"http://127.0.0.1:{S3_PORT}"
    env = {
        **dict.fromkeys(("AWS_ENDPOINT_URL", "METAFLOW_S3_ENDPOINT_URL"), endpoint),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "bench"),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "METAFLOW_DATASTORE_SYSROOT_S3": "s3://bench/metaflow",
    }
    with hosts(1) as (host,), trial(**settings) as run:
        inside = ["ip", "netns", "exec", host]
        server = [
            "weed",
            "server",
            "-ip=127.0.0.1",
            "-dir=.",
            "-volume.max=100",
            "-s3",
            f"-s3.port={S3_PORT}",
        ]
        run.start(*inside, *server, "-master.volumeSizeLimitMB=4000", "-master.telemetry=false", **env)
        make_bucket = [*inside, "aws", "s3", "mb", "s3://bench"]
        run.wait_until(lambda: run.start(*make_bucket, **env).wait() == 0, patience=120, pause=1)
        env |= {"PYTHONPATH": str(run.folder)} if watch_logs else {}
        run.main = run.start(*inside, sys.executable, flow, "--no-pylint", "--datastore=s3", "run", **env)
        yield run


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
