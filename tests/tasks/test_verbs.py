"""Metaflow's decorators and APIs act on the whole gang."""

import pytest
from gang_flow import card_data, card_pages, gang_flow

UNPICKLABLE = """
    class Stubborn(Exception):
        def __reduce__(self):
            raise TypeError("never")
"""
KILL_SECOND_LAUNCHER = """
    import json, os, sys
    *_, module, order = ["", *sys.orig_argv]
    if module.endswith("schedulers.launcher") and json.load(open(order))["spec"]["attempt"] == 1:
        os._exit(1)
"""
FOREIGN_DECORATOR = """
    class Timed(metaflow.decorators.StepDecorator):
        name = "timed"

        def task_decorate(self, step_func, *_):
            return lambda: (report("before"), step_func(), report("after"))

    def timed(step):
        step.decorators.append(Timed(statically_defined=True))
        return step
"""


@pytest.mark.core
@pytest.mark.slow
def test_retry_gives_every_node_a_fresh_attempt(local):
    body = """
        if current.retry_count == 0:
            self.stale = True
            assert gang.rank != 1
        self.attempt = current.retry_count
    """
    join = "report([[i.attempt, hasattr(i, 'stale')] for i in inputs])"
    flow = gang_flow(local, body, nodes=3, above=["@retry(times=2)"], join=join)
    assert local.run(flow, "run").result == [[1, False]] * 3
    attempts = 'answer = [[t.current_attempt, t.successful] for t in Flow("GangFlow").latest_run["train"]]'
    assert local.ask(attempts) == [[1, True]] * 3


@pytest.mark.parametrize("ending", ["retry", "catch"])
@pytest.mark.slow
def test_launcher_that_dies_at_once_does_not_leave_the_join_a_failed_attempt(local, ending):
    (local.folder / "site").mkdir()
    local.write("site/sitecustomize.py", KILL_SECOND_LAUNCHER)
    above = ["@retry(times=2)"] if ending == "retry" else ["@catch(var='state')", "@retry(times=1)"]
    body = "assert current.retry_count\nself.state = 'trained'"
    join = "report([i.state is not None for i in inputs])"
    flow = gang_flow(local, body, above=above, start="self.state = None", join=join)
    assert local.run(flow, "run", env={"PYTHONPATH": str(local.folder / "site")}).result == [True, True]


def test_catch_records_its_tasks_under_a_chosen_datastore_root(local, tmp_path):
    root = tmp_path / "elsewhere" / ".metaflow"
    root.mkdir(parents=True)
    flow = gang_flow(local, "assert False", above=["@catch(var='error')"])
    local.run(flow, "--datastore-root", root, "run")
    caught = local.ask(f"""
        metadata("local@{root.parent}")
        answer = [task.data.error.type for task in Flow("GangFlow").latest_run["train"]]
    """)
    assert caught == ["builtins.AssertionError"] * 2


@pytest.mark.core
@pytest.mark.parametrize("place", ["above", "below"])
@pytest.mark.slow
def test_another_extensions_decorator_wraps_each_node(local, place):
    flow = gang_flow(local, "report('body')", nodes=1, top=FOREIGN_DECORATOR, **{place: ["@timed"]})
    run = local.run(flow, "run")
    assert sorted(run.reports()) == ["after", "before", "body"]


@pytest.mark.parametrize(
    "order",
    [
        pytest.param({"above": ["@catch(var='error')", "@retry(times=1)"]}, marks=pytest.mark.core),
        {"below": ["@catch(var='error')"]},
    ],
    ids=["above with retry", "below"],
)
@pytest.mark.slow
def test_catch_gives_the_join_every_node_with_the_users_exception(local, order):
    body = "print('ran', gang.rank)\nif gang.rank == 2:\n    raise Stubborn('no luck')"
    join = "report([[i.input, i.index, i.error.type, i.error.exception, i.earlier] for i in inputs])"
    flow = gang_flow(
        local, body, items="'abc'", top=UNPICKLABLE, start="self.earlier = 7", join=join, **order
    )
    expected = [[item, i, "__main__.Stubborn", "no luck", 7] for i, item in enumerate("abc")]
    assert local.run(flow, "run").result == expected
    tasks = 'answer = sorted([t.index, t.finished, t.stdout] for t in Flow("GangFlow").latest_run["train"])'
    assert local.ask(tasks)[2] == [2, True, "[rank 2] ran 2\n"]


@pytest.mark.slow
def test_timeout_stops_the_gang_and_can_be_caught(local):
    decorators = ["@catch(var='error')", "@timeout(seconds=2)"]
    flow = gang_flow(
        local, "wait_for_ever()", above=decorators, join="report([i.error.type for i in inputs])"
    )
    run = local.run(flow, "run")
    assert run.result == ["metaflow.plugins.timeout_decorator.TimeoutException"] * 2
    assert "step train timed out after 2 s" in run.root_cause


@pytest.mark.core
def test_environment_secrets_and_user_decorators_reach_every_rank(local):
    top = """
        from metaflow_extensions.multinode import api

        @metaflow.user_step_decorator
        def noted(step_name, flow, inputs=None, attributes=None):
            os.environ["WRAPPED"] = "yes"
            yield
            flow.after = current.multinode.rank
    """
    secret = {"type": "inline", "id": "x", "options": {"env_vars": {"TOKEN": "s3cret"}}}
    flow = gang_flow(
        local,
        "report([os.environ[name] for name in ('GREETING', 'TOKEN', 'WRAPPED')], 'RANK')",
        procs_per_node=2,
        top=top,
        above=["@noted", "@environment(vars={'GREETING': 'a b; $c'})"],
        below=[f"@metaflow.secrets(sources=[{secret}])"],
        join="report([api.rank_values(i, 'after') for i in inputs])",
    )
    run = local.run(flow, "run")
    assert run.reports("RANK") == [["a b; $c", "s3cret", "yes"]] * 4
    assert run.result == [[0, 1], [2, 3]]


@pytest.mark.core
@pytest.mark.slow
def test_card_shows_what_local_rank_0_added(local):
    body = """
        from metaflow.cards import Markdown
        current.card.append(Markdown(f"added by rank {gang.rank}"))
    """
    local.run(gang_flow(local, body, procs_per_node=2, above=["@card"]), "run")
    cards = [card_data(page) for page in card_pages(local)]
    assert [[r for r in range(4) if f"added by rank {r}" in card] for card in cards] == [[0], [2]]


def test_runner_and_a_catch_that_has_nothing_to_catch(local):
    join = "self.seen = [[i.rank, i.error] for i in inputs]"
    gang_flow(local, "self.rank = gang.rank", above=["@catch(var='error')"], join=join)
    assert local.ask("""
        with Runner("flow.py").run() as running:
            answer = [running.status, running.run.data.seen]
    """) == ["successful", [[0, None], [1, None]]]
