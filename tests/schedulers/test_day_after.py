"""One training that is killed, retried and resumed, in `status --all`, `read_metrics` and `gang.id`."""

import json
from types import SimpleNamespace

import pytest
from gang_flow import gang_flow

pytestmark = pytest.mark.slow

BODY = """
    life = 3 if current.origin_run_id else 2 if current.retry_count else gang.restart_count
    report([gang.id, os.environ["WANDB_RUN_ID"]], "ID")
    done = gang.restore().get("done", 0)
    for done in range(done + 1, done + 4):
        gang.log(life=life, rank=gang.rank, **({"last": done} if gang.rank else {}))
        if done % 2 == 0:
            gang.checkpoint(done=done)
    if life < 3:
        gang.barrier()
        if life == 2 and gang.restart_count == 0 and gang.is_main:
            print("TRAINING")
            wait_for_file("go")
        os.kill(os.getpid(), signal.SIGKILL) if gang.is_main else wait_for_ever()
"""
READ = """
    from metaflow_extensions.multinode.api import read_metrics
    answer = read_metrics("GangFlow/{}")
"""


@pytest.fixture(scope="module")
def seen(shared_local):
    local, env = shared_local, {"METAFLOW_MULTINODE_PRICE": "$3600"}
    retry = "@retry(times=1, minutes_between_retries=0)"
    flow = gang_flow(local, BODY, framework="torch", max_restarts=1, above=[retry])
    first = local.start(flow, "run", env=env)
    first.wait_for("TRAINING")
    running = local.ask(READ.format(first.run_id))
    (local.folder / "go").touch()
    first.finish(ok=False)
    resumed = local.run(flow, "resume", env=env)
    listed = local.run(flow, "--quiet", "multinode", "status", "--all", "--json").raw
    return SimpleNamespace(first=first, resumed=resumed, running=running, gangs=json.loads(listed))


def test_id_is_one_text_for_the_whole_training(seen):
    ids = seen.first.reports("ID") + seen.resumed.reports("ID")
    assert len(ids) == 10 and {each for pair in ids for each in pair} == {gang["id"] for gang in seen.gangs}
    assert seen.gangs[0]["id"] == seen.gangs[1]["id"]


def test_metrics_have_one_value_a_step_and_counted_steps_go_on_from_the_checkpoint(seen, shared_local):
    metrics = shared_local.ask(READ.format(seen.resumed.run_id))
    assert metrics["life"] == [[step, life] for step, life in enumerate([0, 0, 1, 1, 2, 2, 2, 2, 3, 3, 3], 1)]
    assert metrics["rank"] == [[step, 0] for step in range(1, 12)]
    assert metrics["last"] == [[step, step] for step in range(1, 12)]
    assert seen.running["life"][:6] == metrics["life"][:6]
    # The last call came an instant before the SIGKILL.
    assert shared_local.ask(READ.format(seen.first.run_id))["life"][-1] == [9, 2]


def test_past_gangs_are_listed_newest_first(seen, shared_local):
    resumed, first = seen.gangs
    assert (resumed["run_id"], resumed["state"], resumed["cause"]) == (seen.resumed.run_id, "succeeded", None)
    assert (first["state"], first["attempt"], first["restarts"]) == ("failed", 1, 1)
    assert "SIGKILL" in first["cause"]
    for gang in seen.gangs:
        assert gang["estimated_cost_usd"] == pytest.approx(3600 * gang["node_hours"])
        assert sum(gang["node_hours_by_use"].values()) == pytest.approx(gang["node_hours"])
        assert 0 < gang["goodput"] < 1
    used = [{use for use, hours in gang["node_hours_by_use"].items() if hours} for gang in seen.gangs]
    assert used == [{"kept", "starting", "saving"}, {"kept", "starting", "saving", "lost", "restarting"}]
    head, *rows = shared_local.run("flow.py", "--quiet", "multinode", "status", "--all").raw.splitlines()
    assert "Estimated cost" in head and [row.split()[1] for row in rows] == ["succeeded", "failed"]
    assert f"${first['estimated_cost_usd']:,.2f}" in rows[1] and rows[1].endswith(first["cause"])
