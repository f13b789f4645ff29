"""Whether a gang goes on, and what agents do without a main node. These tests start no process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from gang.played import BAD_ROW, Board, gang_spec

from metaflow_extensions.multinode.gang.control.board import Invitation
from metaflow_extensions.multinode.gang.control.messages import Assignment, Failed
from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.machine import network
from metaflow_extensions.multinode.gang.membership.generation import Generation
from metaflow_extensions.multinode.gang.membership.rules import End, stranded_node, what_next
from metaflow_extensions.multinode.gang.membership.waiting import Applicant, Waiting
from metaflow_extensions.multinode.gang.spec import Supply, Tuning
from metaflow_extensions.multinode.storage.s3 import S3Store
from metaflow_extensions.multinode.storage.store import DirectoryStore

BATCH, KUBERNETES = Supply(outlives_main=False), Supply(brings_new=True)
FIRST = Generation.first(3)
PERSON = Failure("stopped", "someone asked")
PEER = Failure("unstored", "could not store", "gloo/transport: closed", node=0, rank=0)


def lost(node, kind="lost"):
    return Failure(kind, "it is gone", node=node)


# The failures, the gang's options, its generation, and the machines given up or words of why it ends.
CASES = {
    "an exception": ([BAD_ROW], {}, FIRST, []),
    "no restart left": ([BAD_ROW], {}, replace(FIRST, restarts=2), None),
    "a lost node and no spare": ([lost(1)], {}, FIRST, None),
    "a lost node": ([lost(1), BAD_ROW, PEER], {"spare_nodes": 1}, FIRST, [1]),
    "a node that is taken away": ([lost(2, "stopped")], {"spare_nodes": 1}, FIRST, [2]),
    "the main node": ([lost(0)], {"spare_nodes": 1}, FIRST, [0]),
    "the main node on Batch": ([lost(0)], {"spare_nodes": 1, "supply": BATCH}, FIRST, "the main node"),
    "the main node after the verdict": ([lost(0)], {"spare_nodes": 1}, replace(FIRST, is_over=True), "main"),
    "more nodes than spares": ([lost(1), lost(2)], {"spare_nodes": 1}, FIRST, "no spare is left"),
    "the spare was lost before": (
        [lost(1)],
        {"spare_nodes": 1},
        replace(FIRST, gone={3: lost(3)}),
        "no spare",
    ),
    "a spare that had stepped in": ([lost(1)], {"spare_nodes": 2}, Generation(1, (0, 4, 2)), [4]),
    "all pods": ([lost(0), lost(1), lost(2)], {"supply": KUBERNETES}, FIRST, [0, 1, 2]),
    "an unfit pod": ([lost(1, "setup")], {"supply": KUBERNETES}, FIRST, None),
    "an unfit machine": ([lost(1, "setup")], {"spare_nodes": 1}, FIRST, [1]),
    "unfit spare pods": ([BAD_ROW], {"supply": KUBERNETES}, replace(FIRST, gone={7: lost(7, "setup")}), [7]),
    "a person, and a lost node": ([lost(1), PERSON], {"spare_nodes": 1}, FIRST, "asked to stop"),
    "the time limit": ([lost(1), Failure("timeout", "late")], {"spare_nodes": 1}, FIRST, None),
    "a wrong result": ([Failure("garbled", "odd")], {}, FIRST, "wrong result"),
}


@pytest.mark.parametrize("name", CASES)
def test_what_follows_a_failed_round(name):
    failures, options, generation, expected = CASES[name]
    found = what_next(gang_spec(3, max_restarts=2, **options), generation, failures, uses_restart=True)
    if isinstance(expected, list):
        assert (sorted(found.gone), found.restarts) == (expected, 1)
    else:
        assert found == End() if expected is None else expected in found.reason


def test_machine_that_is_lost_while_no_rank_runs_uses_no_restart():
    spec, spent = gang_spec(3, max_restarts=1, spare_nodes=1), replace(FIRST, restarts=1)
    assert what_next(spec, spent, [lost(1)], uses_restart=False) == replace(spent, gone={1: lost(1)})


@pytest.mark.parametrize(
    ("failed", "supply", "is_open", "expected"),
    [
        ([1], Supply(), True, None),
        ([3, 2], Supply(), True, 2),
        ([0], Supply(), True, None),
        ([0], Supply(), False, 0),
        ([0], BATCH, True, 0),
        ([3, 7], KUBERNETES, True, None),
    ],
)
def test_launcher_ends_only_a_gang_that_would_wait_in_vain(failed, supply, is_open, expected):
    spec = gang_spec(3, max_restarts=1, spare_nodes=1, supply=supply)
    assert stranded_node(spec, FIRST, failed, is_open) == expected


@pytest.mark.parametrize("kind", ["directory", "s3"])
def test_first_proposal_stands(kind, request, tmp_path):
    store = DirectoryStore(tmp_path)
    if kind == "s3":
        client = request.getfixturevalue("aws").client("s3")
        store = S3Store(lambda: client, client.list_buckets()["Buckets"][0]["Name"], tmp_path.name)
    store.create("record", b"first")
    with ThreadPoolExecutor() as pool:
        list(pool.map(store.create, ["record"] * 4, [b"later"] * 4))
    with (tmp_path.parent / f"read-{kind}").open("w+b") as file:
        store.get("record", file)
        file.seek(0)
        assert (file.read(), store.list()) == (b"first", ["record"])


def outcomes(applicants, *, main="ended", restarts=0, count=1, **options):
    """The first `count` things that agents are told, once the main node of a running gang is lost."""
    spec = gang_spec(max_restarts=1, tuning=Tuning(silence_limit=0.05), **options)
    board, listener = Board(spec.num_nodes), network.listen(network.LOOPBACK)
    board.propose(replace(board.generation(), number=1, began_at=1.0, restarts=restarts))
    board.invitations[0] = Invitation(listener.getsockname()[1], "secret")

    async def run():
        told = asyncio.Queue()

        def start(me):
            def tell(message):
                told.put_nowait((me.machine, type(message), message))

            return asyncio.create_task(Waiting(spec, board, network.LOOPBACK, me, tell).run())

        agents = list(map(start, applicants))
        found = [await asyncio.wait_for(told.get(), 120) for _ in range(count)]
        for agent in agents:
            agent.cancel()
        return found

    with listener:
        if main == "ended":
            listener.close()
        return asyncio.run(run()), board


SURVIVOR = Applicant(1, "one", former_main=0)


@pytest.mark.parametrize("main", ["ended", "silent"])
def test_one_spare_takes_the_main_nodes_place_and_the_survivor_keeps_its_own(main):
    applicants = [SURVIVOR, Applicant(2, "two"), Applicant(3, "three")]
    [(machine, kind, told)], board = outcomes(applicants, main=main, spare_nodes=2)
    latest = board.generation()
    assert (kind, told.node, latest.machines, latest.restarts) == (Assignment, 0, (machine, 1), 1)
    assert machine != 1 and [*latest.gone] == [0] and told.generation == latest


def test_new_pod_takes_over_from_a_main_node_that_nobody_survived():
    [(_, kind, _)], board = outcomes([Applicant(2, "new")], main="silent", supply=KUBERNETES)
    assert (kind, board.generation().machines) == (Assignment, (2, 1))


def test_spare_that_has_never_reached_the_main_node_does_not_depose_it():
    [(_, kind, told)], board = outcomes(
        [Applicant(3, "cut off")], main="silent", spare_nodes=2, start_timeout=0.5
    )
    assert kind == Failed and "security group" in told.failure.summary
    assert board.generation().gone == {}


def test_with_no_restart_left_one_agent_gives_the_verdict():
    told, board = outcomes([SURVIVOR, Applicant(2, "two")], restarts=1, count=2, spare_nodes=1)
    assert [kind for _, kind, _ in told] == [Failed] * 2
    assert board.generation().is_over and {(each.kind, each.node) for each in board.verdicts} == {("lost", 0)}


def test_survivor_waits_no_longer_than_start_timeout_for_a_new_main_node():
    [(_, kind, _)], board = outcomes([SURVIVOR], spare_nodes=1, start_timeout=0.2)
    assert kind == Failed and "no machine took its place within 0.2 s" in board.verdicts[0].summary
