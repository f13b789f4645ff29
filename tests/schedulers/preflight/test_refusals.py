"""Each test breaks one thing about a queue or a request, and expects its cause and fix."""

import pytest
from schedulers.preflight.pools import P4D, P_QUOTA, container

from metaflow_extensions.multinode import settings
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.schedulers.batch.preflight import Preflight
from metaflow_extensions.multinode.schedulers.batch.queues import Catalogue
from metaflow_extensions.multinode.schedulers.batch.step_preflight import check_cuda, check_image
from metaflow_multinode_sandbox.account import CPU_QUEUE

pytestmark = pytest.mark.usefixtures("inside")

WHOLE_P4D = container(instance_type=P4D, vcpus=96, gpus=8, efa_devices=4, memory_mib=1_100_000)


def check(*wanted):
    """How many nodes each queue holds: None if that is unknown, and 0 if it is passed over."""
    warnings = []
    found = Preflight(warnings.append).limits(wanted)
    return [
        0 if each is None else min((limit.nodes for limit in each), default=None) for each in found
    ], warnings


def refusal(queue, asked=WHOLE_P4D):
    with pytest.raises(GangError) as raised:
        check((queue, asked))
    return str(raised.value)


def test_a_sound_queue_passes_in_silence(pools):
    assert check((pools.pool(), WHOLE_P4D)) == ([4], [])


def test_missing_queue():
    assert "there is no Batch queue 'nowhere' in us-east-1. Check the region" in refusal("nowhere")


def test_disabled_queue(pools):
    assert "takes no jobs: it is DISABLED. Enable it" in refusal(
        pools.queue(pools.environment(), state="DISABLED")
    )


def test_invalid_queue(pools, aws):
    aws.faults.invalidate(queue := pools.pool())
    assert "takes no jobs: it is INVALID (CLIENT_ERROR - Access denied). Repair it" in refusal(queue)


def test_disabled_environment(pools):
    name = pools.environment(state="DISABLED")
    assert f"its compute environment {name} is DISABLED" in refusal(pools.queue(name))


def test_invalid_environment(pools, aws):
    aws.faults.invalidate(name := pools.environment())
    assert f"its compute environment {name} is INVALID (CLIENT_ERROR" in refusal(pools.queue(name))


def test_a_fair_share_queue_needs_a_share(pools, monkeypatch):
    queue = pools.fair_share(pools.environment())
    assert "where every job names its share. Set METAFLOW_MULTINODE_SHARE" in refusal(queue)
    monkeypatch.setenv("METAFLOW_MULTINODE_SHARE", "vision")
    assert check((queue, WHOLE_P4D)) == ([4], [])


def test_a_share_is_sent_where_the_queue_cannot_be_read(pools, aws, monkeypatch):
    monkeypatch.setenv("METAFLOW_MULTINODE_SHARE", "vision")
    assert Catalogue().share(CPU_QUEUE) == {}
    aws.faults.deny("batch:DescribeJobQueues")
    assert Catalogue().share(CPU_QUEUE) == {"shareIdentifier": "vision", "schedulingPriorityOverride": 0}


@pytest.mark.parametrize(
    ("name", "value", "read", "expected"),
    [
        ("SHARE", "team a", settings.share, "letters and digits"),
        ("PRIORITY", "10000", settings.share, "at most 9999"),
        ("PRIORITY", "high", settings.share, "a whole number"),
        ("QUEUES", '{"p4d.24xlarge": []}', settings.queues, "JSON such as"),
        ("QUEUES", '{"p4d.24xlarge": ["a", 1]}', settings.queues, "JSON such as"),
    ],
)
def test_a_bad_setting(monkeypatch, name, value, read, expected):
    monkeypatch.setenv(f"METAFLOW_MULTINODE_{name}", value)
    with pytest.raises(GangError, match=f"METAFLOW_MULTINODE_{name} must be .*{expected}"):
        read()


@pytest.mark.parametrize("asked", [WHOLE_P4D, container(gpus=8)], ids=["by-type", "by-size"])
def test_the_quota_limits_a_gang_and_one_below_a_node_refuses_it(pools, aws, asked):
    queue = pools.pool()
    aws.faults.vcpu_quota(200, P_QUOTA)
    assert check((queue, asked)) == ([2], [])
    aws.faults.vcpu_quota(0, P_QUOTA)
    assert f"raise ec2 {P_QUOTA} from 0 to at least 96 vCPUs" in refusal(queue, asked)


def test_a_fallback_type_has_a_quota_of_its_own(pools, aws):
    aws.faults.vcpu_quota(0, P_QUOTA)
    g5 = pools.pool(efa=0, instanceTypes=["g5.12xlarge"]), container(instance_type="g5.12xlarge")
    limits, (warning,) = check((pools.pool(), WHOLE_P4D), g5)
    assert limits == [0, 8] and P_QUOTA in warning


def test_a_quota_that_may_not_apply_refuses_nothing(pools, aws):
    aws.faults.vcpu_quota(0, P_QUOTA)
    block = pools.environment(template={"InstanceMarketOptions": {"MarketType": "capacity-block"}})
    assert check((pools.queue(pools.environment(), block), WHOLE_P4D)) == ([4], [])
    either = pools.pool(efa=0, instanceTypes=[P4D, "g5.48xlarge"])
    assert check((either, container(gpus=8))) == ([4], [])


@pytest.mark.parametrize("kind", ["SPOT", "FARGATE", "FARGATE_SPOT", "UNMANAGED"])
def test_environments_that_run_no_multi_node_job(pools, kind):
    name = pools.unmanaged_environment() if kind == "UNMANAGED" else pools.environment(efa=0, type=kind)
    said = refusal(pools.queue(name))
    assert f"has only {kind} compute environments" in said
    assert "Use a queue with a managed, on-demand EC2 environment" in said


def test_only_the_environments_that_can_run_a_gang_count(pools):
    spot, disabled = pools.environment(type="SPOT"), pools.environment(state="DISABLED")
    assert check((pools.queue(spot, disabled, pools.environment(maxvCpus=200)), WHOLE_P4D)) == ([2], [])


def test_environments_do_not_add_up(pools):
    queue = pools.queue(pools.environment(maxvCpus=192), pools.environment(maxvCpus=288))
    assert check((queue, WHOLE_P4D)) == ([3], [])


def test_a_type_that_the_queue_does_not_offer():
    assert "does not offer p4d.24xlarge, only c5, m5, r5. Map the type" in refusal(CPU_QUEUE)


@pytest.mark.parametrize("types", [["m5.large"], ["optimal"]])
def test_gpus_from_a_queue_without_any(pools, types):
    queue = pools.pool(efa=0, instanceTypes=types)
    assert "has no instance type with GPUs" in refusal(queue, container(gpus=1))
    assert check((queue, container()))[0][0] > 0


@pytest.mark.parametrize("instance_type", [None, "g5.xlarge"])
@pytest.mark.parametrize(
    ("asked", "lack"),
    [
        ({"gpus": 2}, "1 GPUs, not 2"),
        ({"vcpus": 5}, "4 vCPUs, not 5"),
        ({"memory_mib": 16384}, "about 15155 MiB of usable memory, not 16384"),
        ({"efa_devices": 1}, "0 EFA interfaces, not 1"),
    ],
)
def test_a_node_that_fits_no_type(pools, instance_type, asked, lack):
    queue = pools.pool(efa=0, instanceTypes=["g5.xlarge"])
    said = refusal(queue, container(instance_type=instance_type, **asked))
    assert f"g5.xlarge has {lack}. Ask @batch or @resources for less" in said


def test_a_family_is_judged_by_its_smallest_type_that_fits(pools):
    queue = pools.pool(efa=0, instanceTypes=["g5"], maxvCpus=100)
    assert check((queue, container(gpus=4))) == ([100 // 48], [])


def test_memory_that_may_just_fit_is_a_warning(pools):
    queue = pools.pool(efa=0, instanceTypes=["g5.xlarge"])
    limits, (warning,) = check((queue, container(memory_mib=15800)))
    assert limits == [96]
    assert "15155 MiB is safe" in warning


def test_max_vcpus_below_one_node(pools):
    said = refusal(pools.pool(maxvCpus=64))
    assert "that takes 96 vCPUs" in said and "maxvCpus=64. Raise" in said


def test_a_node_takes_its_whole_instance_from_max_vcpus(pools):
    assert check((pools.pool(), container(instance_type=P4D, vcpus=1))) == ([4], [])


def test_too_few_efa_interfaces_in_the_launch_template(pools):
    _, (warning,) = check((pools.pool(efa=1), WHOLE_P4D))
    assert "they ask for 4 EFA devices, and the launch template attaches 1" in warning


def test_an_unfit_entry_of_a_list_is_passed_over(pools):
    limits, (warning,) = check((pools.pool(type="SPOT"), WHOLE_P4D), (pools.pool(), WHOLE_P4D))
    assert limits == [0, 4]
    assert warning.startswith("A queue of p4d.24xlarge will be passed over, because queue")


@pytest.mark.parametrize(
    ("action", "limits"),
    [
        ("batch:DescribeJobQueues", [None, None]),
        ("batch:DescribeComputeEnvironments", [None, None]),
        ("ec2:DescribeInstanceTypes", [None, 4]),
        ("ec2:DescribeLaunchTemplateVersions", [4, 4]),
        ("servicequotas:GetServiceQuota", [4, 4]),
    ],
)
def test_a_check_without_permission_warns_once_and_goes_on(pools, aws, action, limits):
    queue = pools.pool()
    aws.faults.deny(action)
    assert check((queue, container(efa_devices=4)), (queue, WHOLE_P4D)) == (
        limits,
        [f"The gang's queue was not fully checked, because AWS denied {action}."],
    )


@pytest.mark.parametrize("image", ["python:3.11", "public.ecr.aws/docker/library/python:3.12.1-slim"])
def test_a_bare_image(image):
    with pytest.raises(GangError, match=r"is plain Python, without torch.*add it with @pypi or @conda"):
        check_image(container(image=image), Options(), pytest.fail)


@pytest.mark.parametrize(("image", "framework"), [("python:3.11", "none"), ("python:3.11-torch", "torch")])
def test_an_image_that_will_do(image, framework):
    check_image(container(image=image), Options(framework=framework), pytest.fail)


def test_a_private_image_of_that_name_may_be_anything():
    warnings = []
    check_image(container(image="registry.example/python:3.11"), Options(), warnings.append)
    assert "looks like plain Python" in warnings[0]


def test_cuda_13_on_p3_draws_a_warning():
    warnings = []
    for instance_type in ("p3dn.24xlarge", P4D):
        check_cuda(container(image="training:2.9-cu130", instance_type=instance_type), warnings.append)
    (warning,) = warnings
    assert "V100s of p3dn.24xlarge" in warning
