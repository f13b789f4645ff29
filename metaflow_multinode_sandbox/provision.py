"""The default stack: what a Metaflow deployment with GPU queues has."""

import json
from collections.abc import Callable
from typing import Any

from . import account
from .records import Json

_CPU_TYPES = ["c5", "m5", "r5"]
_CPU_MAX_VCPUS = 1024
_GPU_MAX_VCPUS = 16 * 96
_ZONE = f"{account.REGION}a"


def provision(client: Callable[[str], Any]) -> None:
    client("s3").create_bucket(Bucket=account.BUCKET)
    client("dynamodb").create_table(
        TableName=account.TABLE,
        KeySchema=[{"AttributeName": "pathspec", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "pathspec", "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    iam, batch = client("iam"), client("batch")
    _role(iam, account.JOB_ROLE, "ecs-tasks")
    # Nothing enforces it. It is there for the policy simulator, and so for `doctor`.
    grant = {"Effect": "Allow", "Action": ["s3:*", "batch:*", "dynamodb:*", "logs:*"], "Resource": "*"}
    iam.put_role_policy(
        RoleName=account.JOB_ROLE.rpartition("/")[2],
        PolicyName="tasks",
        PolicyDocument=json.dumps({"Version": "2012-10-17", "Statement": [grant]}),
    )
    _role(iam, account.STEP_FUNCTIONS_ROLE, "states")
    _role(iam, account.EVENTS_ROLE, "events")
    service_role = _role(iam, "sandbox-batch", "batch")
    _role(iam, "sandbox-instance", "ec2")
    profile = iam.create_instance_profile(InstanceProfileName="sandbox-instance")["InstanceProfile"]
    iam.add_role_to_instance_profile(InstanceProfileName="sandbox-instance", RoleName="sandbox-instance")

    shared = {"type": "EC2", "minvCpus": 0, "instanceRole": profile["Arn"], **_network(client("ec2"))}
    cpu = {"instanceTypes": _CPU_TYPES, "maxvCpus": _CPU_MAX_VCPUS}
    _queue(batch, account.CPU_QUEUE, service_role, shared | cpu)
    for instance_type, queue in account.GPU_QUEUES.items():
        gpu = {
            "instanceTypes": [instance_type],
            "maxvCpus": _GPU_MAX_VCPUS,
            "ec2Configuration": [{"imageType": "ECS_AL2023_NVIDIA"}],
        }
        _queue(batch, queue, service_role, shared | gpu)


def _role(iam: Any, name_or_arn: str, service: str) -> str:
    trust = {
        "Effect": "Allow",
        "Principal": {"Service": f"{service}.amazonaws.com"},
        "Action": "sts:AssumeRole",
    }
    role = iam.create_role(
        RoleName=name_or_arn.rpartition("/")[2],
        AssumeRolePolicyDocument=json.dumps({"Version": "2012-10-17", "Statement": [trust]}),
    )
    return str(role["Role"]["Arn"])


def _network(ec2: Any) -> Json:
    """A private subnet behind a NAT gateway, and a group that lets nodes reach each other."""
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]

    def subnet(cidr: str, **way_out: str) -> str:
        made = ec2.create_subnet(VpcId=vpc, CidrBlock=cidr, AvailabilityZone=_ZONE)["Subnet"]["SubnetId"]
        table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
        ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", **way_out)
        ec2.associate_route_table(RouteTableId=table, SubnetId=made)
        return str(made)

    internet = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    ec2.attach_internet_gateway(InternetGatewayId=internet, VpcId=vpc)
    public = subnet("10.0.255.0/24", GatewayId=internet)
    address = ec2.allocate_address(Domain="vpc")["AllocationId"]
    nat = ec2.create_nat_gateway(SubnetId=public, AllocationId=address)["NatGateway"]["NatGatewayId"]
    private = subnet("10.0.0.0/20", NatGatewayId=nat)

    group = ec2.create_security_group(GroupName="sandbox", Description="Batch nodes", VpcId=vpc)["GroupId"]
    itself = [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}]
    ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=itself)
    ec2.authorize_security_group_egress(GroupId=group, IpPermissions=itself)
    return {"subnets": [private], "securityGroupIds": [group]}


def _queue(batch: Any, name: str, service_role: str, resources: Json) -> None:
    environment = batch.create_compute_environment(
        computeEnvironmentName=name,
        type="MANAGED",
        state="ENABLED",
        serviceRole=service_role,
        computeResources=resources,
    )
    batch.create_job_queue(
        jobQueueName=name,
        state="ENABLED",
        priority=1,
        computeEnvironmentOrder=[{"order": 1, "computeEnvironment": environment["computeEnvironmentArn"]}],
    )
