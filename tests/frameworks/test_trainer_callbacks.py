"""What Hugging Face and Lightning do in a gang whose code has no callback of ours."""

import re

import pytest
from frameworks.support import QUIET
from gang_flow import gang_flow

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(shared_local):
    shared_local.add("trainer_cases.py")
    body = "print('\\nRESULT', json.dumps(trainer_cases.run_all()))"
    # Here the libraries are imported before the step. The examples import them in it.
    top = "if 'RANK' in os.environ: import trainer_cases"
    return shared_local.run(gang_flow(shared_local, body, top=top, framework="torch"), "run", env=QUIET)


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


def test_a_checkpoint_that_goes_unused_is_named(run):
    named = re.findall(r"starts at step 0, although the gang's folder holds \S+/output/(\S+)\. ", run.output)
    assert named == ["hf/checkpoint-3", "lightning_logs/version_0/checkpoints/epoch=2-step=3.ckpt"]


def test_a_node_that_lacks_the_best_checkpoint_is_named(run):
    lacking = re.findall(r"the best checkpoint, (\S+), is not on node (\d)", run.output)
    assert lacking == [("disk-1/checkpoint-3", "1")]


def test_lightnings_callback_can_be_pickled_with_its_trainer(ranks):
    assert all(rank["can_be_pickled"] for rank in ranks)
