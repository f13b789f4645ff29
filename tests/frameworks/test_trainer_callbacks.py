"""What Hugging Face and Lightning do in a gang whose code has no callback of ours."""

import pytest
from frameworks.support import QUIET
from gang_flow import gang_flow

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(shared_local):
    shared_local.add("preloading.py")
    shared_local.add("trainer_cases.py")
    body = """
    import trainer_cases
    if not gang.restart_count:
        trainer_cases.leave_checkpoints()
        raise RuntimeError("a rehearsed crash")
    print("\\nRESULT", json.dumps(trainer_cases.run_all()))
    """
    # Here the libraries are imported before the step. The examples import them in it.
    flow = gang_flow(shared_local, body, framework="preloading:Trainers", max_restarts=1)
    return shared_local.run(flow, "run", env=QUIET)


@pytest.fixture(scope="module")
def ranks(run):
    first, second = run.reports()
    return first, second


@pytest.mark.parametrize("library", ["accelerate", "hugging_face", "lightning"])
def test_every_rank_ends_with_the_weights_of_one_process(ranks, library):
    for rank in ranks:
        assert rank[library] == pytest.approx(rank["alone"], abs=1e-6)


@pytest.mark.parametrize("case", ["workers", "validation", "old_name"])
def test_lightning_resumes_with_the_same_dropout_and_order(ranks, case):
    for rank in ranks:
        whole, resumed = rank[case]
        assert whole == resumed


@pytest.mark.parametrize(("case", "step"), [("unlike_hugging_face", 1), ("unlike_lightning", 8)])
def test_ranks_that_resume_at_different_steps_are_stopped(ranks, case, step):
    for rank in ranks:
        assert f"Rank 0 starts at step {step} and rank 1 at step 0" in rank[case]


@pytest.mark.parametrize(("case", "name"), [("hugging_face", "checkpoint-7"), ("lightning", "7.ckpt")])
def test_restart_that_would_not_use_its_checkpoint_is_stopped(ranks, case, name):
    for rank in ranks:
        assert f"{name} from an earlier start" in rank[f"unused_{case}"]


def test_best_checkpoint_that_other_nodes_cannot_reach_is_refused_before_training(ranks):
    for rank in ranks:
        assert "load_best_model_at_end needs rank 0's checkpoints on every node" in rank["best_elsewhere"]


def test_lightnings_callback_can_be_pickled_with_its_trainer(ranks):
    assert all(rank["can_be_pickled"] for rank in ranks)
