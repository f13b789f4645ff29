"""Plans today's configuration over the state of a stack that the first release applied.

first_release_state.json holds the managed resources of commit 3c54542, applied to moto with VARIABLES.
"""

import json
import shutil
from pathlib import Path

import pytest
from terraform import harness

pytestmark = [pytest.mark.terraform, pytest.mark.slow]

OLD_STATE = Path(__file__).with_name("first_release_state.json")
IMAGE = "registry.example.com/team/torch:1"
POOLS = {
    "p3": {"instance_type": "p3dn.24xlarge", "skip_if_unavailable": True},
    "p4d": {"instance_type": "p4d.24xlarge"},
    "block": {
        "instance_type": "p5.48xlarge",
        "availability_zone": "us-east-1f",
        "max_nodes": 2,
        "capacity_reservation": {"id": "cr-0123456789abcdef0", "capacity_block": True},
    },
}
VARIABLES = {"container_image": IMAGE, "pools": POOLS}
# Batch cannot change an environment's strategy to BEST_FIT. Its queue stays.
REPLACED = {'module.pool["block"].aws_batch_compute_environment.this': "replace"}
FORGOTTEN = {"aws_cloudwatch_log_group.jobs[0]": "remove"}


@pytest.fixture(scope="module")
def old_stack(moto_endpoint: str, tmp_path_factory: pytest.TempPathFactory) -> harness.Stack:
    stack = harness.prepare(moto_endpoint, tmp_path_factory.mktemp("old"), VARIABLES)
    shutil.copy(OLD_STATE, stack.directory / "terraform.tfstate")
    return stack


def losses(plan: harness.Plan) -> dict[str, str]:
    assert plan.errors == []
    return {
        address: action
        for address, action in plan.changes.items()
        if action not in ("create", "update", "move", "read")
    }


def test_an_upgrade_destroys_no_bucket_table_or_queue_and_keeps_the_image(old_stack: harness.Stack) -> None:
    # This moto never held the resources, so a refresh would forget them.
    assert losses(old_stack.plan("-refresh=false", "-out=upgrade")) == REPLACED | FORGOTTEN

    planned = json.loads(old_stack.run("terraform", "show", "-json", "upgrade"))["planned_values"]["outputs"]
    profile = json.loads(planned["metaflow_profile_json"]["value"])
    assert profile["METAFLOW_BATCH_CONTAINER_IMAGE"] == IMAGE
    assert "METAFLOW_MULTINODE_IMAGE" not in profile


def test_an_upgrade_waits_for_running_gangs(old_stack: harness.Stack) -> None:
    with harness.instance_of(old_stack, "metaflow-multinode-block"):
        (refusal,) = old_stack.plan("-refresh=false").errors
    assert "Apply it when the pool is idle" in refusal


def test_adding_a_zone_adds_a_queue_and_keeps_the_first_and_busy_pools_can_be_forced(
    old_stack: harness.Stack,
) -> None:
    p4d = {"instance_type": "p4d.24xlarge", "availability_zones": ["us-east-1a", "us-east-1b"]}
    with harness.instance_of(old_stack, "metaflow-multinode-block"):
        plan = old_stack.plan("-refresh=false", pools={**POOLS, "p4d": p4d}, update_busy_pools=True)

    assert losses(plan) == REPLACED | FORGOTTEN
    assert {address: action for address, action in plan.changes.items() if "job_queue" in address} == {
        'module.pool["block"].module.queue.aws_batch_job_queue.this': "update",
        'module.pool["p4d-us-east-1b"].module.queue.aws_batch_job_queue.this': "create",
    }


def test_the_regions_job_logs_outlive_the_stack_that_made_their_group(
    moto_endpoint: str, tmp_path: Path
) -> None:
    """3c54542 and 73e6e70 have the same resource for the group. No other test uses this region."""
    region, group = "eu-west-1", {"logGroupName": "/aws/batch/job"}
    stack = harness.prepare(
        moto_endpoint, tmp_path, {"name": "other", "log_retention_days": None}, region=region
    )
    state = json.loads(OLD_STATE.read_text().replace("us-east-1", region))
    state["resources"] = [each for each in state["resources"] if each["type"] == "aws_cloudwatch_log_group"]
    (stack.directory / "terraform.tfstate").write_text(json.dumps(state))
    logs = stack.client("logs")
    logs.create_log_group(**group, tags={"metaflow-multinode:stack": "metaflow-multinode"})
    logs.put_retention_policy(**group, retentionInDays=30)
    logs.create_log_stream(**group, logStreamName="payroll/default/1")

    plan = stack.plan()
    assert losses(plan) == FORGOTTEN
    assert sum("aws logs delete-retention-policy" in warning for warning in plan.warnings) == 1

    with pytest.raises(AssertionError, match="terraform state rm"):
        stack.destroy()

    logs.delete_retention_policy(**group)
    stack.run("terraform", "apply", "-auto-approve", "-target=aws_cloudwatch_log_group.jobs")
    assert stack.plan().warnings == []
    stack.destroy()
    assert len(logs.describe_log_streams(**group)["logStreams"]) == 1
