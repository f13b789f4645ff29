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
DECORATORS = """
    from metaflow_extensions.multinode import api

    def foreign(place):
        class Timed(metaflow.decorators.StepDecorator):
            name = f"timed_{place}"

            def task_decorate(self, step_func, *_):
                return lambda: (report("before", place), step_func(), report("after", place))

        def timed(step):
            step.decorators.append(Timed(statically_defined=True))
            return step

        return timed

    @metaflow.user_step_decorator
    def noted(step_name, flow, inputs=None, attributes=None):
        os.environ["WRAPPED"] = "yes"
        yield
        flow.after = current.multinode.rank
"""


def run_with_a_second_launcher_that_dies_at_once(local, flow):
    (local.folder / "site").mkdir()
    local.write("site/sitecustomize.py", KILL_SECOND_LAUNCHER)
    return local.run(flow, "run", env={"PYTHONPATH": str(local.folder / "site")})


@pytest.mark.core
@pytest.mark.slow
def test_retry_gives_every_node_a_fresh_attempt_also_after_a_launcher_that_died(local):
    body = """
        if current.retry_count == 0:
            self.stale = True
            assert gang.rank != 1
        self.attempt = current.retry_count
    """
    join = "report([[i.attempt, hasattr(i, 'stale')] for i in inputs])"
    flow = gang_flow(local, body, above=["@retry(times=2)"], join=join)
    assert run_with_a_second_launcher_that_dies_at_once(local, flow).result == [[2, False]] * 2
    attempts = 'answer = [[t.current_attempt, t.successful] for t in Flow("GangFlow").latest_run["train"]]'
    assert local.ask(attempts) == [[2, True]] * 2


@pytest.mark.slow
def test_launcher_that_dies_at_once_under_catch_does_not_leave_the_join_a_failed_attempt(local):
    above, join = ["@catch(var='state')", "@retry(times=1)"], "report([i.state is not None for i in inputs])"
    flow = gang_flow(local, "assert False", above=above, start="self.state = None", join=join)
    assert run_with_a_second_launcher_that_dies_at_once(local, flow).result == [True, True]


def test_catch_below_multinode_records_its_tasks_under_a_chosen_datastore_root(local, tmp_path):
    root = tmp_path / "elsewhere" / ".metaflow"
    root.mkdir(parents=True)
    join = "report([i.error.type for i in inputs])"
    flow = gang_flow(local, "assert False", below=["@catch(var='error')"], join=join)
    run = local.run(flow, "--datastore-root", root, "run")
    caught = local.ask(f"""
        metadata("local@{root.parent}")
        answer = [task.data.error.type for task in Flow("GangFlow").latest_run["train"]]
    """)
    assert caught == run.result == ["builtins.AssertionError"] * 2


@pytest.mark.core
@pytest.mark.slow
def test_catch_gives_the_join_every_node_with_the_users_exception(local):
    body = "print('ran', gang.rank)\nif gang.rank == 2:\n    raise Stubborn('no luck')"
    join = "report([[i.input, i.index, i.error.type, i.error.exception, i.earlier] for i in inputs])"
    above = ["@catch(var='error')", "@retry(times=1)"]
    flow = gang_flow(
        local, body, items="'abc'", top=UNPICKLABLE, start="self.earlier = 7", join=join, above=above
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


@pytest.fixture(scope="module")
def decorated(shared_local):
    body = """
        from metaflow.cards import Markdown
        current.card.append(Markdown(f"added by rank {gang.rank}"))
        report([os.environ[name] for name in ("GREETING", "TOKEN", "WRAPPED")], "RANK")
    """
    secret = {"type": "inline", "id": "x", "options": {"env_vars": {"TOKEN": "s3cret"}}}
    flow = gang_flow(
        shared_local,
        body,
        procs_per_node=2,
        top=DECORATORS,
        above=["@noted", "@environment(vars={'GREETING': 'a b; $c'})", "@card", "@foreign('ABOVE')"],
        below=[f"@metaflow.secrets(sources=[{secret}])", "@foreign('BELOW')"],
        join="report([api.rank_values(i, 'after') for i in inputs])",
    )
    return shared_local.run(flow, "run")


@pytest.mark.core
def test_environment_secrets_and_user_decorators_reach_every_rank(decorated):
    assert decorated.reports("RANK") == [["a b; $c", "s3cret", "yes"]] * 4
    assert decorated.result == [[0, 1], [2, 3]]


@pytest.mark.core
@pytest.mark.parametrize("place", ["ABOVE", "BELOW"])
def test_another_extensions_decorator_wraps_each_node(decorated, place):
    assert sorted(decorated.reports(place)) == ["after"] * 2 + ["before"] * 2


@pytest.mark.core
def test_card_shows_what_local_rank_0_added(decorated, shared_local):
    cards = [card_data(page) for page in card_pages(shared_local)]
    assert [[r for r in range(4) if f"added by rank {r}" in card] for card in cards] == [[0], [2]]


def test_runner_and_a_catch_that_has_nothing_to_catch(local):
    join = "self.seen = [[i.rank, i.error] for i in inputs]"
    gang_flow(local, "self.rank = gang.rank", above=["@catch(var='error')"], join=join)
    assert local.ask("""
        with Runner("flow.py").run() as running:
            answer = [running.status, running.run.data.seen]
    """) == ["successful", [[0, None], [1, None]]]
