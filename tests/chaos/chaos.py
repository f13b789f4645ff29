"""Seeded chaos: each round is a real run with a random shape, fault, rank and moment."""

import argparse
import contextlib
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from harness import PATIENCE, Workspace, local_environment

from metaflow_multinode_sandbox import Sandbox

FLOW = Path(__file__).with_name("chaos_flow.py")
SPARES_FLOW = FLOW.with_name("spares_flow.py")
SHAPES = [(2, 1), (3, 1), (1, 2), (2, 2)]
IN_THE_BODY = ["before the group", "before backward"]
ANYWHERE = ["loading", *IN_THE_BODY, "after training", "storing"]
MOMENTS = {
    "raise": ANYWHERE,
    "sys.exit(0)": ANYWHERE,
    "os._exit(0)": [*ANYWHERE, "any instant"],
    "SIGKILL": [*ANYWHERE, "any instant"],
    "SIGSEGV": [*ANYWHERE, "any instant"],
    "SIGSTOP": IN_THE_BODY,
    "early return": IN_THE_BODY,
    "supervisor killed": ["any instant"],
    "run killed": ["any instant"],
}
# Gangs with spares or min_nodes, which must end as if nothing had happened.
WITH_SPARES = ["any instant", "restart", "checkpoint", "storing"]
MOMENTS |= dict.fromkeys(("node lost", "node cut off", "two nodes lost", "shrink"), WITH_SPARES)
MOMENTS["outage"] = list(WITH_SPARES)  # of S3, with the same end
WROTE = re.compile(r"WROTE (\d+-\d+)")
FILES = """
from metaflow_extensions.multinode.api import download_folder
root = download_folder(Flow("ChaosFlow").latest_run["train"], to="fetched")
answer = {path.name: path.read_text() for path in root.iterdir()}
"""
VERDICTS = ("hang", "orphan", "wrong culprit", "false success", "lost work", "wrong result")


def plan(seed):
    chance = random.Random(seed)
    (nodes, ranks), fault = chance.choice(SHAPES), chance.choice(list(MOMENTS))
    victims = []
    if MOMENTS[fault] is WITH_SPARES:
        count = {"two nodes lost": 2, "shrink": chance.choice([1, 2])}.get(fault, 1)
        nodes, ranks = (3, 1) if count == 2 else chance.choice([(2, 1), (3, 1), (2, 2)])
        victims = chance.sample(range(nodes), count)
    return {
        "nodes": nodes,
        "ranks": ranks,
        "fault": fault,
        "moment": chance.choice(MOMENTS[fault]),
        "rank": victims[0] * ranks + chance.randrange(ranks) if victims else chance.randrange(nodes * ranks),
        "victims": victims,
        "step": chance.randrange(20),
        "delay": chance.random() / 4,
        # A folder that goes back with a lost node takes the checkpoint in memory with it.
        "memory": chance.choice([None, "with a folder", "alone"]) if victims else None,
    }


def play(chosen, folder):
    """What went wrong, the seconds from the fault until no rank was left, and the console."""
    env = {"CHAOS": json.dumps(chosen)}
    if chosen["fault"] == "outage":
        with Sandbox() as aws:
            return _play_an_outage(chosen, Workspace(folder, aws.environ()), env, aws)
    workspace = Workspace(folder, local_environment(folder))
    if chosen["victims"]:
        return _play_with_spares(chosen, workspace, env)
    run = workspace.start(FLOW, "run", env=env)
    node = chosen["rank"] // chosen["ranks"]
    try:
        struck = float(run.wait_for(r"FAULT (\S+)")[0])
        if chosen["fault"] in ("supervisor killed", "run killed"):
            target = workspace.supervisor(node) if chosen["fault"] == "supervisor killed" else run.process
            struck = time.time()
            target.kill()
        seconds = _when_ranks_are_gone(run) - struck
        run.finish(ok=None)
    except AssertionError:
        run.process.kill()
        workspace.survivors()
        return ["hang"], None, run.output
    culprit = f"node {node}," + ("" if chosen["fault"] == "supervisor killed" else f" rank {chosen['rank']},")
    causes = re.findall(r"Root cause: (.*)", run.output)
    found = {
        "orphan": workspace.survivors(),
        "false success": run.process.returncode == 0 or "JOINED" in run.output,
        "wrong culprit": chosen["fault"] != "run killed"
        and [c.startswith(culprit) for c in causes] != [True],
    }
    if chosen["fault"] not in ("supervisor killed", "run killed") and (wrote := WROTE.findall(run.output)):
        files = workspace.ask(FILES)
        found["lost work"] = set(wrote) - files.keys()
        found["wrong result"] = set(files.values()) - {"first half\nsecond half\n"}
    return [verdict for verdict, happened in found.items() if happened], seconds, run.output


def _play_with_spares(chosen, workspace, env):
    """Its seconds run until the ranks train again."""
    run = workspace.start(SPARES_FLOW, "run", env=env | {"METAFLOW_MULTINODE_SILENCE_LIMIT": "6"})
    try:
        run.wait_for("FAULT")
        supervisors, struck = [workspace.titled(f"node {node}") for node in chosen["victims"]], time.time()
        for supervisor in supervisors:
            # To the others, a stopped node is one whose packets are dropped.
            (supervisor.suspend if chosen["fault"] == "node cut off" else supervisor.kill)()
        run.finish(ok=None)
    except AssertionError:
        run.process.kill()
        workspace.survivors()
        return ["hang"], None, run.output
    victims, shrinks = set(chosen["victims"]), chosen["fault"] == "shrink"
    size = chosen["nodes"] - len(victims) * shrinks
    blamed = set(map(int, re.findall(r"Replaced node (\d+)", run.output)))
    found = {
        "orphan": workspace.survivors(),
        "lost work": run.process.returncode != 0,
        "wrong result": run.process.returncode == 0 and run.reports() != [[True] * size],
        "wrong culprit": not (min(victims) >= size or min(victims) in blamed)
        if shrinks
        else blamed != victims,
    }
    seconds = max(run.reports("TRAINING")) - struck
    return [verdict for verdict, happened in found.items() if happened], seconds, run.output


def _play_an_outage(chosen, workspace, env, aws):
    """It lasts up to 25 s, of all requests or of writes alone. The seconds run from its end to the run's."""
    run = workspace.start(SPARES_FLOW, "--datastore", "s3", "run", env=env)
    try:
        run.wait_for("FAULT")
        aws.faults.throttle("s3:*" if chosen["step"] % 2 else "s3:PutObject", times=None)
        (workspace.folder / "down").touch()
        time.sleep(100 * chosen["delay"])
        aws.faults.reset()
        ended = time.time()
        run.finish(ok=None)
    except AssertionError:
        run.process.kill()
        workspace.survivors()
        return ["hang"], None, run.output
    found = {
        "orphan": workspace.survivors(),
        "lost work": run.process.returncode != 0,
        "wrong result": run.process.returncode == 0 and run.reports() != [[True] * chosen["nodes"]],
        "wrong culprit": run.output.count("Restarting all ranks") != (chosen["moment"] == "restart"),
    }
    return [verdict for verdict, happened in found.items() if happened], time.time() - ended, run.output


def _when_ranks_are_gone(run):
    deadline = time.monotonic() + PATIENCE
    while any(_is_alive(int(pid)) for pid in re.findall(r"PID (\d+)", run.raw)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return time.time()


def _is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=1, help="more is quicker, and inflates the times")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.rounds)
    verdicts, times = Counter(), defaultdict(list)

    def one(seed):
        with tempfile.TemporaryDirectory() as folder:
            return play(plan(seed), Path(folder))

    with ThreadPoolExecutor(options.at_once) as pool:
        for seed, (wrong, seconds, output) in zip(seeds, pool.map(one, seeds), strict=True):
            print(seed, json.dumps(plan(seed)), seconds and round(seconds, 2), *wrong, flush=True)
            print(output if wrong else "", end="")
            verdicts.update(wrong)
            times[plan(seed)["fault"]] += [] if seconds is None else [seconds]
    print("\nFault, rounds, and seconds until no rank was left or a spare trained (median, worst):")
    for fault in filter(times.get, MOMENTS):
        median, worst = statistics.median(times[fault]), max(times[fault])
        print(f"{fault:18} {len(times[fault]):4} {median:6.2f} {worst:6.2f}")
    print(", ".join(f"{verdict}: {verdicts[verdict]}" for verdict in VERDICTS))
    return 1 if verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
