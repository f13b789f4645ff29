"""What a long training loses: to faults and saves together, to one lost node, and to calls in each step."""

import contextlib
import sys
import time
from collections.abc import Iterator

import psutil

from .jobs.work import title
from .trial import OURS, TORCHRUN, Sample, Trial, trial

WINDOW_S = 120
# The times are no multiples of each other's, so that no two faults share a restart.
RANK_KILLS, NODE_LOSSES = range(5, WINDOW_S, 20), range(35, WINDOW_S, 60)
PEER_INTERVALS = (50, 100, 200)


def goodput(repeats: int) -> Iterator[Sample]:
    """Once, whatever `repeats` is. Each contender is held against its own pace with no fault and no save."""
    for contender, intervals in (OURS, [0]), (TORCHRUN, PEER_INTERVALS):
        with _training(contender) as (run, _):
            time.sleep(20)
            undisturbed = _pace(run)
        for interval in intervals:
            with _training(contender, mb=200, interval=interval) as (run, agent):
                began = run.events("round")[0]
                for second in sorted([*RANK_KILLS, *NODE_LOSSES, WINDOW_S]):
                    time.sleep(max(began + second - time.time(), 0))
                    if second in RANK_KILLS:
                        _kill_rank(run)
                    elif second in NODE_LOSSES:
                        agent = _lose_node(run, agent)
                name = f"{contender}, {interval} steps" if interval else contender
                yield "goodput lost (%)", name, 100 * (1 - _pace(run) / undisturbed)
                steps = run.events("steps")
                yield (
                    "steps made twice (% of time)",
                    name,
                    (len(steps) - steps[-1]) / undisturbed / WINDOW_S * 100,
                )
                yield "held up by saves (% of time)", name, sum(run.events("held")) / WINDOW_S * 100
                yield "rounds that trained", name, len(run.events("round"))


def lost_node(repeats: int) -> Iterator[Sample]:
    for name, settings in [("a spare", {}), ("@retry", {"spares": 0, "retries": 1})] * repeats:
        with _training(OURS, **settings) as (run, _):
            run.wait_until(lambda: len(run.events("steps")) > 200, pause=0.5)
            struck = time.time()
            _lose_node(run, None)
            yield "lost node to the next step (s)", name, run.wait_for("round", 2)[1] - struck


def step_calls(repeats: int) -> Iterator[Sample]:
    for _ in range(repeats):
        with trial(work="time_calls", nodes=2, ranks=1) as run:
            run.launch(OURS)
            yield from run.samples()


@contextlib.contextmanager
def _training(contender: str, **settings: object) -> Iterator[tuple[Trial, psutil.Process | None]]:
    """After the first step. The process is torchrun's second agent: the first holds the rendezvous."""
    shape = {"work": "in_a_gang", "nodes": 2, "ranks": 1, "restarts": 100, "spares": len(NODE_LOSSES)}
    with trial(None, **shape | settings) as run:
        agent = None
        if contender == OURS:
            run.launch(OURS)
        else:
            _start_agent(run, is_host=True)
            agent = _start_agent(run, is_host=False)
        run.wait_for("round")
        yield run, agent


def _start_agent(run: Trial, is_host: bool) -> psutil.Process:
    options = f"""--nnodes=2 --nproc-per-node=1 --max-restarts=100 --rdzv-backend=c10d --local-addr=127.0.0.1
        --rdzv-endpoint=127.0.0.1:{run.port} --rdzv-conf=is_host={is_host},keep_alive_interval=1"""
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), "long_training.py"]
    return psutil.Process(run.start(*command).pid)


def _pace(run: Trial) -> float:
    return run.events("steps")[-1] / (time.time() - run.events("round")[0])


def _kill_rank(run: Trial) -> None:
    """A contender that is still restarting is spared."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if (rank := psutil.Process(int(run.events("pid_1")[-1]))) in run.processes():
            rank.kill()


def _lose_node(run: Trial, agent: psutil.Process | None) -> psutil.Process | None:
    """A new agent of torchrun is started at once."""
    if agent is None:
        next(each for each in run.processes() if title(each) == "multinode node 1").kill()
        _kill_rank(run)
        return None
    for process in agent, *agent.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return _start_agent(run, is_host=False)
