"""Checkpoints, folders, gradients over a slow link, and large artifacts and logs."""

import os
import sys
from collections.abc import Iterator

from . import network
from .trial import OURS, Sample, trial


def checkpoint(repeats: int) -> Iterator[Sample]:
    with trial(repeats=repeats) as run:
        run.start(sys.executable, "checkpoint_flow.py", "--no-pylint", "run")
        yield from run.samples()


def checkpoint_pause(repeats: int) -> Iterator[Sample]:
    for ranks in 1, 2, 4:
        with trial(repeats=repeats, kinds="pause", ranks=ranks) as run:
            run.start(sys.executable, "checkpoint_flow.py", "--no-pylint", "run")
            yield from run.samples()


def checkpoint_s3(repeats: int) -> Iterator[Sample]:
    if network.has_s3():
        with network.flow_on_s3("checkpoint_flow.py", repeats=repeats) as run:
            yield from run.samples()


def folder(repeats: int) -> Iterator[Sample]:
    if network.has_s3():
        with network.flow_on_s3("folder_flow.py", repeats=repeats) as run:
            yield from run.samples()


def compression(repeats: int) -> Iterator[Sample]:
    if os.geteuid() != 0:
        print("compression is left out: its network namespaces need root")
        return
    with network.slow_link() as hosts, trial() as run:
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


def artifacts(repeats: int) -> Iterator[Sample]:
    """Once, whatever `repeats` is."""
    for contender in (OURS, "ordinary foreach"):
        with trial(gang=contender == OURS, mb=1000) as run:
            run.start(sys.executable, "sizes_flow.py", "--no-pylint", "run")
            began = min(run.wait_for("body"))
            peak = run.peak_pss_mb(until=lambda: len(run.events("read")) == 4)
            yield "peak PSS, 4 readers of 1 GB (MB)", contender, max(peak, run.pss_mb())
            yield "until all 4 have read 1 GB (s)", contender, max(run.events("read")) - began


def logs(repeats: int) -> Iterator[Sample]:
    """Once, whatever `repeats` is."""
    for lines in (10**6, 10**5) if network.has_s3() else ():
        with network.flow_on_s3("sizes_flow.py", watch_logs=True, gang=True, lines=lines) as run:
            run.wait_until(lambda: run.events("end"), pause=1)
            name = f"{lines:,} lines"
            yield "log sent to S3 (MB)", name, sum(run.events("log_bytes")) / 1e6
            yield "peak memory of the process that sends it (MB)", name, max(run.events("sender_kib")) / 976.6
