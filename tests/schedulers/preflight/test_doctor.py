"""Each test breaks one thing, and expects that check, and no other, to say so."""

import json
from dataclasses import replace

import pytest
from schedulers.preflight.pools import ANYWHERE, P4D, container, from_itself

from metaflow_extensions.multinode.schedulers.batch.doctor import examination
from metaflow_extensions.multinode.schedulers.batch.doctor.pool import Setup, Target, profile_targets
from metaflow_extensions.multinode.schedulers.findings import report
from metaflow_multinode_sandbox import account

pytestmark = pytest.mark.usefixtures("inside")

SOUND = Setup(
    targets=[],
    datastore_root=f"s3://{account.BUCKET}/metaflow",
    job_roles=(account.JOB_ROLE,),
    launcher_role=account.JOB_ROLE,
    launcher_queue=account.CPU_QUEUE,
    table=account.TABLE,
)
EVERYTHING = {"Effect": "Allow", "Action": "*", "Resource": "*"}


@pytest.fixture(scope="module")
def sound(pools):
    return pools.pool()


def examine(queue, asked=None, instance_type=P4D, **changes):
    return list(
        examination.examine(replace(SOUND, **{"targets": [Target(queue, instance_type, asked)]} | changes))
    )


def complaints(*arguments, **changes):
    return [finding for finding in examine(*arguments, **changes) if finding.status != "ok"]


def complaint(*arguments, **changes):
    (finding,) = complaints(*arguments, **changes)
    return f"{finding.status} {finding.check}: {finding.text}"


def test_a_sound_account_passes_every_check_and_is_left_as_it_was(sound, aws):
    findings = examine(sound, nodes=4)
    assert {finding.status for finding in findings} == {"ok"}
    assert [finding.check for finding in findings] == [
        *("credentials", "datastore", "queue", "subnets", "security groups", "zone", "placement group"),
        *("EFA interfaces", "maxvCpus", "vCPU quota", "metadata service", "your permissions", "job role"),
        *("launcher role", "launcher queue"),
    ]
    reads = ("Describe", "Get", "List", "Simulate")
    assert [c.name for c in aws.calls() if not c.action.startswith(reads)] == [
        "s3:PutObject",
        "s3:DeleteObject",
    ]


def test_the_report_has_a_line_a_check_and_fails_only_on_a_failure(pools):
    lines = []
    assert report(examine(pools.pool(placementGroup=None)), lines.append) == 0
    assert lines[-1] == "\n14 passed, 0 failed, 1 in doubt, 0 not checked."
    assert report(examine("nowhere"), lines.append) == 1
    assert any(line.startswith("FAIL  queue              there is no Batch queue") for line in lines)


# Access


@pytest.mark.parametrize(
    ("root", "text"),
    [(None, "need an S3 datastore"), ("s3://no-such-bucket/x", "Check METAFLOW_DATASTORE_SYSROOT_S3")],
)
def test_missing_datastore(sound, root, text):
    said = complaint(sound, datastore_root=root)
    assert said.startswith("FAIL datastore") and text in said


@pytest.mark.parametrize(
    ("action", "check"),
    [
        ("s3:PutObject", "datastore"),
        ("s3:GetObject", "datastore"),
        ("batch:DescribeJobs", "your permissions"),
        ("batch:ListJobs", "your permissions"),
        ("batch:DescribeJobDefinitions", "your permissions"),
    ],
)
def test_a_permission_that_a_run_needs(sound, aws, action, check):
    aws.faults.deny(action)
    said = complaint(sound)
    assert said.startswith(f"FAIL {check}") and f"AWS denied {action} on resource: " in said
    assert said.endswith("Allow that action for the role or user that runs this")


def test_permissions_that_only_the_doctor_needs_fail_nothing(sound, aws):
    for action in ("ec2:*", "iam:*", "servicequotas:*", "s3:DeleteObject"):
        aws.faults.deny(action)
    found = complaints(sound)
    assert {finding.status for finding in found} == {"skip"}
    assert found[0].text == "not checked, because AWS denied ec2:DescribeSubnets"
    assert {"vCPU quota", "launcher role"} <= {finding.check for finding in found}


@pytest.mark.parametrize("action", ["SubmitJob", "DescribeJobs", "ListJobs", "TerminateJob"])
def test_the_launcher_lacks_a_permission(sound, pools, action):
    role = pools.role({"Effect": "Allow", "NotAction": f"batch:{action}", "Resource": "*"})
    said = complaint(sound, launcher_role=role)
    assert said.startswith("FAIL launcher role") and f"is not allowed batch:{action}. Add that" in said


def test_the_launcher_may_submit_to_other_queues_only(sound, pools):
    denial = {
        "Effect": "Deny",
        "Action": "batch:SubmitJob",
        "Resource": f"arn:aws:batch:*:*:job-queue/{sound}",
    }
    assert complaint(sound, launcher_role=pools.role(EVERYTHING, denial)).startswith("FAIL launcher role")


def test_a_permission_under_a_condition_is_only_in_doubt(sound, pools):
    role = pools.role(EVERYTHING | {"Condition": {"StringEquals": {"aws:RequestedRegion": "us-east-1"}}})
    assert complaint(sound, launcher_role=role).startswith("warn launcher role")


def test_the_job_role_may_not_write(sound, pools):
    role = pools.role({"Effect": "Allow", "Action": ["s3:Get*", "s3:List*"], "Resource": "*"})
    said = complaint(sound, job_roles=(role,))
    assert said.startswith("warn job role") and "is not allowed s3:PutObject." in said


@pytest.mark.parametrize("roles", [(), (f"{account.JOB_ROLE}-gone",)])
def test_no_job_role(sound, roles):
    assert complaint(sound, job_roles=roles).startswith("FAIL job role")


@pytest.mark.parametrize(
    ("queue", "text"), [("nowhere", "no Batch queue"), ("sandbox-p4d", "only GPU instances")]
)
def test_the_launcher_queue(sound, queue, text):
    said = complaint(sound, launcher_queue=queue)
    assert said.startswith("FAIL launcher queue") and text in said


def test_a_launcher_queue_with_some_gpu_instances_is_in_doubt(sound, pools):
    said = complaint(sound, launcher_queue=pools.pool(efa=0, instanceTypes=["m5", "g5.xlarge"]))
    assert said.startswith("warn launcher queue") and "may hold a g5.xlarge" in said


# Queue


def test_no_queue():
    assert complaint(None, targets=[]).startswith("FAIL queue: no Batch queue is set")


def test_every_zone_of_a_pool_is_examined(sound, pools, monkeypatch):
    lacking = pools.pool(pools.network(zone="us-east-1e"))
    monkeypatch.setenv("METAFLOW_MULTINODE_QUEUES", json.dumps({P4D: [sound, lacking]}))
    (finding,) = complaints(None, targets=profile_targets())
    assert (finding.place, finding.check) == (f"Queue {lacking}", "zone")


def test_a_spot_queue(pools):
    assert "FAIL queue" in complaint(pools.pool(type="SPOT"))


def test_a_type_mapped_to_the_wrong_queue(sound):
    assert complaint(sound, instance_type="p5.48xlarge").startswith(
        "FAIL queue: it does not offer p5.48xlarge"
    )


# Subnets


def without_nat(pools):
    network = pools.network()
    pools.ec2.delete_route(RouteTableId=network.table, DestinationCidrBlock=ANYWHERE)
    return network


def test_a_subnet_with_no_way_out(pools):
    network = without_nat(pools)
    assert complaint(pools.pool(network)).startswith(f"FAIL subnets: {network.subnet} has no way out. Use")


def test_a_public_subnet(pools):
    network = without_nat(pools)
    gateway = pools.ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    pools.ec2.create_route(RouteTableId=network.table, DestinationCidrBlock=ANYWHERE, GatewayId=gateway)
    assert complaint(pools.pool(network)).startswith(f"FAIL subnets: {network.subnet} is public")


def test_a_subnet_that_has_only_the_main_table(pools):
    network = pools.network()
    made = pools.ec2.create_subnet(VpcId=network.vpc, CidrBlock="10.1.1.0/24", AvailabilityZone="us-east-1a")
    second = made["Subnet"]["SubnetId"]
    said = complaint(pools.pool(network, subnets=[network.subnet, second]))
    assert said.startswith(f"FAIL subnets: {second} has no way out")


def test_endpoints_may_stand_in_for_a_way_out(pools):
    network = without_nat(pools)
    service = "com.amazonaws.us-east-1.ecr.dkr"
    pools.ec2.create_vpc_endpoint(VpcId=network.vpc, ServiceName=service, VpcEndpointType="Interface")
    assert complaint(pools.pool(network)).startswith("warn subnets")


# Security groups


def plain_pool(pools, network):
    return pools.pool(network, efa=0, instanceTypes=["g5.xlarge"])


def test_a_group_that_does_not_admit_itself(pools):
    network = pools.network()
    pools.ec2.revoke_security_group_ingress(GroupId=network.group, IpPermissions=from_itself(network.group))
    queue = plain_pool(pools, network)
    expected = (
        f"FAIL security groups: {network.group} does not let nodes reach each other. Allow all traffic in"
    )
    assert complaint(queue, instance_type=None).startswith(expected)

    def admit(first, last):
        rule = {
            "IpProtocol": "tcp",
            "FromPort": first,
            "ToPort": last,
            "IpRanges": [{"CidrIp": "10.1.0.0/16"}],
        }
        pools.ec2.authorize_security_group_ingress(GroupId=network.group, IpPermissions=[rule])

    admit(29500, 29500)
    assert complaint(queue, instance_type=None).startswith(expected)
    admit(0, 65535)
    assert complaints(queue, instance_type=None) == []


def test_a_group_that_lets_nothing_out(pools):
    network = pools.network()
    queue, outside = plain_pool(pools, network), [{"IpProtocol": "-1", "IpRanges": [{"CidrIp": ANYWHERE}]}]
    pools.ec2.revoke_security_group_egress(GroupId=network.group, IpPermissions=outside)
    assert "Allow outbound HTTPS" in complaint(queue, instance_type=None)
    pools.ec2.revoke_security_group_egress(GroupId=network.group, IpPermissions=from_itself(network.group))
    assert "Allow all traffic outbound to the group itself" in complaint(queue, instance_type=None)


def test_efa_nodes_get_the_default_group_which_someone_has_emptied(pools):
    network = pools.network()
    default = network.default_group
    pools.ec2.revoke_security_group_ingress(GroupId=default, IpPermissions=from_itself(default))
    said = complaint(pools.pool(network))
    assert (
        said.startswith("FAIL security groups") and f"nodes get the VPC's default group, {default}," in said
    )


def test_an_open_outbound_rule_does_not_carry_efa(pools):
    network = pools.network()
    pools.ec2.revoke_security_group_egress(GroupId=network.group, IpPermissions=from_itself(network.group))
    assert complaint(pools.pool(network)).startswith(
        f"FAIL EFA interfaces: EFA traffic is blocked by {network.group}"
    )


def test_a_deleted_group(pools):
    network = pools.network()
    queue = plain_pool(pools, network)
    pools.ec2.delete_security_group(GroupId=network.group)
    said = complaint(queue, instance_type=None)
    assert said.startswith("FAIL security groups") and said.endswith("Correct the compute environment")


# Capacity


def test_two_zones(pools):
    network = pools.network()
    subnets = [network.subnet, pools.subnet(network, "10.1.1.0/24", "us-east-1b")]
    said = complaint(pools.pool(network, subnets=subnets))
    assert said.startswith("FAIL zone: the subnets span us-east-1a, us-east-1b")
    loose = pools.pool(network, subnets=subnets, efa=0, instanceTypes=["g5.xlarge"], placementGroup=None)
    found = complaints(loose, instance_type=None)
    assert [(each.status, each.check) for each in found] == [("warn", "zone"), ("warn", "placement group")]


def test_a_zone_that_lacks_the_type(pools):
    said = complaint(pools.pool(pools.network(zone="us-east-1e")))
    assert said.startswith("FAIL zone: EC2 does not offer p4d.24xlarge in us-east-1e. Give the environment a")


def test_placement_groups(pools):
    assert complaint(pools.pool(placementGroup=None)).startswith("warn placement group: none")
    assert complaint(pools.pool(placementGroup="gone")).startswith(
        "FAIL placement group: gone does not exist"
    )
    assert "keeps nodes apart" in complaint(pools.pool(placementGroup=pools.placement_group("spread")))
    in_template = {"Placement": {"GroupName": pools.placement_group()}}
    assert complaints(pools.pool(placementGroup=None, template=in_template)) == []


def test_efa_interfaces(pools):
    few = pools.pool(efa=1)
    assert complaint(few).startswith("warn EFA interfaces: the launch template attaches 1 of the 4")
    assert complaint(few, container(efa_devices=4)).startswith("FAIL EFA interfaces: nodes cannot start")
    assert complaints(few, container(efa_devices=1)) == []
    assert complaint(pools.pool(efa=5)).startswith("FAIL EFA interfaces: the launch template attaches 5")


def test_max_vcpus(sound, pools):
    assert complaint(sound, nodes=5).startswith(
        "FAIL maxvCpus: maxvCpus=384 holds 4 x p4d.24xlarge, so a gang"
    )
    assert complaint(pools.pool(maxvCpus=96)).startswith("warn maxvCpus")


@pytest.mark.parametrize(("vcpus", "nodes"), [(0, None), (192, 3)])
def test_quota(sound, aws, vcpus, nodes):
    aws.faults.vcpu_quota(vcpus, "L-417A185B")
    said = complaint(sound, nodes=nodes)
    assert said.startswith(f"FAIL vCPU quota: the quota of {vcpus} vCPUs holds {vcpus // 96} x p4d.24xlarge")
    assert said.endswith(f"Ask Service Quotas to raise ec2 L-417A185B to at least {(nodes or 2) * 96}")


def test_another_family_has_another_quota(pools, aws):
    aws.faults.vcpu_quota(0, "L-417A185B")
    assert complaints(plain_pool(pools, None), instance_type=None) == []


# Metadata service. The doctor judges these addresses by the routes, and never connects to them.


def service(host):
    return {"uses_service": True, "service_url": host and f"http://{host}:8080"}


def test_a_service_in_the_same_vpc(sound):
    assert complaints(sound, **service("10.1.200.5")) == []


@pytest.mark.parametrize(("host", "text"), [("127.0.0.1", "is this machine"), (None, "given no URL")])
def test_a_service_that_only_this_machine_knows(sound, host, text):
    said = complaint(sound, **service(host))
    assert said.startswith("FAIL metadata service") and text in said


def test_a_service_in_another_vpc_needs_peering(pools):
    network = pools.network()
    queue = pools.pool(network)
    said = complaint(queue, **service("10.2.0.5"))
    assert said.startswith(f"FAIL metadata service: {network.subnet} has no route to 10.2.0.5")

    theirs = pools.ec2.create_vpc(CidrBlock="10.2.0.0/16")["Vpc"]["VpcId"]
    peering = pools.ec2.create_vpc_peering_connection(VpcId=network.vpc, PeerVpcId=theirs)
    pools.ec2.create_route(
        RouteTableId=network.table,
        DestinationCidrBlock="10.2.0.0/16",
        VpcPeeringConnectionId=peering["VpcPeeringConnection"]["VpcPeeringConnectionId"],
    )
    assert complaints(queue, **service("10.2.0.5")) == []
