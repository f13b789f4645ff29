"""A gang of one, gangs in a branch and in an outer foreach, in both kinds of Map."""

import pytest
from schedulers.step_functions.deployed import FLOWS, result, trigger, wait

pytestmark = pytest.mark.slow

# Each node's item, the size of its gang, and its index in both foreaches.
NESTED_GANGS = [[["a", 2, [0, 0]], ["b", 2, [0, 1]]], [["c", 1, [1, 0]]]]


def test_gangs_in_an_outer_foreach_in_a_branch_keep_to_their_own_items(aws, cloud):
    flow = FLOWS / "shapes_flow.py"
    cloud.run(flow, "step-functions", "create")
    wait(aws, trigger(cloud, flow))
    assert result(aws) == NESTED_GANGS
    assert sorted(len(job.nodes) for job in aws.jobs(multinode=True)) == [1, 2]


def test_gangs_run_in_a_distributed_map(aws, cloud):
    flow = FLOWS / "distributed_flow.py"
    cloud.run(flow, "step-functions", "create", "--use-distributed-map")
    wait(aws, trigger(cloud, flow))
    assert result(aws) == NESTED_GANGS
    assert any("sfn_distributed_map_output" in call.resource for call in aws.calls("s3:PutObject"))
