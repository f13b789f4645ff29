"""Checkpoints, gradients over a slow link, and large artifacts and logs."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from metaflow_multinode_sandbox import Sandbox, account

from .trial import OURS, Sample, trial


def checkpoint(repeats: int) -> Iterator[Sample]:
    with Sandbox() as aws, trial(aws.environ(), repeats=repeats, bucket=account.BUCKET) as run:
        run.start(sys.executable, "checkpoint_flow.py", "--datastore=s3", "run")
        run.wait_until(lambda: len(run.events("by_hand")) == repeats, patience=900, pause=1)
        for contender, event in ((OURS, "ours"), ("torch.save and upload", "by_hand")):
            for seconds in run.events(event):
                yield "training stalled by 500 MB to S3 (s)", contender, seconds


def compression(repeats: int) -> Iterator[Sample]:
    if os.geteuid() != 0:
        print("compression is left out: its network namespaces need root")
        return
    with _slow_link() as hosts, trial() as run:
        for rank, host in enumerate(hosts):
            place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
            inside = ["ip", "netns", "exec", host]
            run.start(*inside, sys.executable, "slow_link_rank.py", GLOO_SOCKET_IFNAME="eth0", **place)
        kinds = ("stock", "fp16", "bf16", "powersgd-rank-4", "powersgd-rank-1")
        run.wait_until(lambda: run.events(f"accuracy_{kinds[-1]}"), pause=1)
        for kind in kinds:
            for seconds in run.events(f"seconds_{kind}"):
                yield "step over 200 Mbit/s (s)", kind, seconds
            yield "accuracy after 40 steps", kind, run.events(f"accuracy_{kind}")[0]


def sizes(repeats: int) -> Iterator[Sample]:
    """Once, whatever `repeats` is: a million lines take minutes."""
    for unit, size in [("MB", 100), ("MB", 1000), ("lines", 10**5), ("lines", 10**6)]:
        for contender in (OURS, "ordinary foreach"):
            with trial(gang=contender == OURS, **{unit: size}) as run:
                run.start(sys.executable, "sizes_flow.py", "run")
                began = min(run.wait_for("body"))
                peak = run.peak_pss_mb(until=lambda: run.events("join"))
                yield f"peak PSS with {size:,} {unit} (MB)", contender, peak
                yield f"step with {size:,} {unit} (s)", contender, run.events("join")[0] - began


@contextlib.contextmanager
def _slow_link() -> Iterator[list[str]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    hosts = [f"multinode-bench-{os.getpid()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as undo:
        for host in hosts:
            run(f"ip netns add {host}")
            undo.callback(run, f"ip netns delete {host}")
        run(f"ip -n {hosts[0]} link add eth0 type veth peer name eth0 netns {hosts[1]}")
        for i, host in enumerate(hosts):
            run(f"ip -n {host} address add 10.0.0.{i + 1}/24 dev eth0")
            run(f"ip -n {host} link set eth0 up")
            run(f"ip -n {host} link set lo up")
            run(f"tc -n {host} qdisc add dev eth0 root tbf rate 200mbit burst 256kb latency 100ms")
        yield hosts
