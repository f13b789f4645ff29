"""A pool in two zones, the metadata service, and a pool that Batch refuses and the user then removes."""

import json
from dataclasses import dataclass

import pytest
from terraform import harness
from terraform.harness import Json, Stack
from terraform.permissions import allows, role_statements

pytestmark = [pytest.mark.terraform, pytest.mark.slow]

REGION = "eu-west-1"
ZONES = [f"{REGION}b", f"{REGION}a"]
VPN = "10.8.0.0/16"
VARIABLES = {
    "name": "mf",
    "existing_bucket": {"name": "mine"},
    "metadata_service": {"client_cidr_blocks": [VPN]},
    "pools": {
        "g5": {"instance_type": "g5.xlarge", "availability_zones": ZONES},
        "p3": {
            "instance_type": "p3.16xlarge",
            "availability_zone": ZONES[0],
            "hardware": {"vcpus": 64, "gpus": 8, "memory_mib": 499712},
        },
    },
}


@dataclass(frozen=True)
class Applied:
    stack: Stack
    errors: list[Json]
    events: list[tuple[str, str]]  # Such as apply_start, and a resource's address.
    queues_at_first: set[str]
    profile: Json


@pytest.fixture(scope="module")
def applied(moto_endpoint: str, tmp_path_factory: pytest.TempPathFactory) -> Applied:
    stack = harness.prepare(moto_endpoint, tmp_path_factory.mktemp("options"), VARIABLES, region=REGION)
    printed = stack.run("terraform", "apply", "-auto-approve", "-json", "-parallelism=30", check=False)
    lines = [json.loads(line) for line in printed.splitlines()]
    errors = [line["diagnostic"] for line in lines if line["@level"] == "error"]
    assert "metaflow_profile_json" in stack.outputs(), errors
    events = [(line["type"], line["hook"]["resource"]["addr"]) for line in lines if "hook" in line]
    queues = queue_names(stack)
    stack.set_variables(VARIABLES | {"pools": {"g5": VARIABLES["pools"]["g5"]}})
    profile = json.loads(stack.outputs()["metaflow_profile_json"])
    stack.run("terraform", "apply", "-auto-approve", "-refresh=false", "-target=module.pool")
    return Applied(stack, errors, events, queues, profile)


def queue_names(stack: Stack) -> set[str]:
    return {queue["jobQueueName"] for queue in stack.client("batch").describe_job_queues()["jobQueues"]}


def test_a_refused_pool_holds_up_only_the_pools_queues_until_it_is_removed(applied: Applied) -> None:
    (error,) = applied.errors
    assert error["address"] == 'module.pool["p3"].aws_batch_compute_environment.this'

    statements = role_statements(applied.stack.client("iam"), applied.profile["METAFLOW_SFN_IAM_ROLE"])
    queues = applied.stack.client("batch").describe_job_queues()["jobQueues"]
    assert applied.queues_at_first == {"mf-cpu"}
    assert queue_names(applied.stack) == {"mf-cpu", "mf-g5", f"mf-g5-{ZONES[1]}"}
    assert all(allows(statements, "batch:SubmitJob", queue["jobQueueArn"]) for queue in queues)


def test_the_first_environment_is_made_alone(applied: Applied) -> None:
    """It makes Batch's service-linked role."""
    first, second, *_ = (
        event
        for event in applied.events
        if "compute_environment" in event[1] and event[0] != "apply_progress"
    )
    assert (first[0], second) == ("apply_start", ("apply_complete", first[1]))


def test_each_zone_has_its_own_queue_and_placement_group_in_the_given_order(applied: Applied) -> None:
    batch, ec2 = applied.stack.client("batch"), applied.stack.client("ec2")
    zones, groups = [], set()
    for name in json.loads(applied.profile["METAFLOW_MULTINODE_QUEUES"])["g5.xlarge"]:
        ((entry,),) = (
            q["computeEnvironmentOrder"] for q in batch.describe_job_queues(jobQueues=[name])["jobQueues"]
        )
        reply = batch.describe_compute_environments(computeEnvironments=[entry["computeEnvironment"]])
        resources = reply["computeEnvironments"][0]["computeResources"]
        zones += [
            each["AvailabilityZone"]
            for each in ec2.describe_subnets(SubnetIds=resources["subnets"])["Subnets"]
        ]
        groups.add(resources["placementGroup"])
    assert (zones, len(groups)) == (ZONES, 2)


def test_the_service_and_its_database_are_private(applied: Applied) -> None:
    (balancer,) = applied.stack.client("elbv2").describe_load_balancers()["LoadBalancers"]
    (database,) = applied.stack.client("rds").describe_db_instances()["DBInstances"]

    def admitted(group: str) -> set[tuple[int, str]]:
        reply = applied.stack.client("ec2").describe_security_group_rules(
            Filters=[{"Name": "group-id", "Values": [group]}]
        )
        rules = [rule for rule in reply["SecurityGroupRules"] if not rule["IsEgress"]]
        return {
            (rule["ToPort"], rule.get("CidrIpv4") or rule["ReferencedGroupInfo"]["GroupId"]) for rule in rules
        }

    (group,), (database_group,) = balancer["SecurityGroups"], database["VpcSecurityGroups"]
    assert (balancer["Scheme"], database["PubliclyAccessible"], database["StorageEncrypted"]) == (
        "internal",
        False,
        True,
    )
    assert admitted(group) == {(8080, "10.42.0.0/16"), (8080, VPN)}
    assert admitted(database_group["VpcSecurityGroupId"]) == {(5432, group)}
    assert applied.profile["METAFLOW_DEFAULT_METADATA"] == "service"
    for setting in ("METAFLOW_SERVICE_URL", "METAFLOW_SERVICE_INTERNAL_URL"):
        assert applied.profile[setting] == f"http://{balancer['DNSName']}:8080"


def test_the_service_gets_its_database_and_a_password_that_stays_secret(applied: Applied) -> None:
    (database,) = applied.stack.client("rds").describe_db_instances()["DBInstances"]
    task = applied.stack.client("ecs").describe_task_definition(taskDefinition="mf-metadata")[
        "taskDefinition"
    ]
    (container,) = task["containerDefinitions"]
    (secret,) = container["secrets"]
    name = secret["valueFrom"].partition(":parameter")[2]
    password = applied.stack.client("ssm").get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"]
    policy = applied.stack.client("iam").get_role_policy(
        RoleName=task["executionRoleArn"].split("/")[-1], PolicyName="execution"
    )

    assert {"name": "MF_METADATA_DB_HOST", "value": database["Endpoint"]["Address"]} in container[
        "environment"
    ]
    assert password not in json.dumps([container, applied.stack.outputs()])
    assert [secret["valueFrom"]] in [each["Resource"] for each in policy["PolicyDocument"]["Statement"]]


def test_a_further_plan_finds_no_drift_in_the_pools_or_the_service(applied: Applied) -> None:
    changed = [
        each for each in applied.stack.plan().changes if each.startswith(("module.pool", "module.metadata"))
    ]
    # moto forgets the service's enable_execute_command and its grace period.
    assert changed == ["module.metadata_service[0].aws_ecs_service.this"]
