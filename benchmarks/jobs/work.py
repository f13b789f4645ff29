"""The work that every contender does, under any launcher. BENCH_WORK names it; events go to BENCH_EVENTS."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

Log = Callable[..., None]
STEADY_SECONDS = 8.0
BATCH = 256


def note(event: str, value: float | None = None) -> None:
    with open(os.environ["BENCH_EVENTS"], "a") as events:
        events.write(f"{event} {time.time() if value is None else value}\n")


def beside_events(name: str) -> str:
    return os.path.join(os.path.dirname(os.environ["BENCH_EVENTS"]), name)


def report(measure: str, contender: str, value: float) -> None:
    with open(beside_events("samples"), "a") as samples:
        samples.write(json.dumps([measure, contender, value]) + "\n")


def warm_memory(megabytes: int) -> None:
    """A virtual machine gives idle pages back to its host, and whoever takes them next would pay for it."""
    bytearray(b"x") * (megabytes << 20)


@contextlib.contextmanager
def timed(measures: str | list[str], contender: str) -> Iterator[None]:
    warm_memory(1400)
    began = time.perf_counter()
    yield
    seconds = time.perf_counter() - began
    for measure in [measures] if isinstance(measures, str) else measures:
        report(measure, contender, seconds)


def wait_until_measured() -> None:
    while not os.path.exists("measured"):
        time.sleep(0.1)


def title(process: Any) -> str:
    return " ".join(process.as_dict(["cmdline"])["cmdline"] or ()).strip()


def stepper(width: int) -> Callable[[], Any]:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(BATCH, width)

    def step() -> Any:
        optimizer.zero_grad()
        loss = model(rows).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def start(log: Log) -> None:
    stepper(64)()
    note("first_step")
    wait_until_measured()


def steady(log: Log) -> None:
    import torch.distributed as dist

    step = stepper(512)
    began = time.perf_counter()
    for _ in range(50):
        step()
    steps = [int(50 * STEADY_SECONDS / (time.perf_counter() - began))]
    dist.broadcast_object_list(steps)
    note("steady")
    began = time.perf_counter()
    for i in range(steps[0]):
        loss = step().item()
        log(loss=loss)
        if i % 10 == 0:
            print(f"step {i}: loss {loss}", flush=True)
    note("samples_a_second", steps[0] * BATCH * dist.get_world_size() / (time.perf_counter() - began))
    wait_until_measured()


def fault(log: Log) -> None:
    is_first_life = not os.path.exists("struck")
    if is_first_life:
        note("pid", os.getpid())
    step = stepper(64)
    for _ in range(20):
        step()
        if not is_first_life:
            note("recovered")
    if is_first_life and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        open("struck", "w").close()
        note("fault")
        os.kill(os.getpid(), signal.SIGKILL)
    step()


def main(log: Log = lambda **_: None) -> None:
    import torch.distributed as dist

    {"start": start, "steady": steady, "fault": fault}[os.environ["BENCH_WORK"]](log)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
