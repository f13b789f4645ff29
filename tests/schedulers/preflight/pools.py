"""Builds queues in the sandbox that are right in every way but the one that a test chooses."""

import json
import uuid
from dataclasses import dataclass

from metaflow_extensions.multinode.schedulers.batch.definition import Container
from metaflow_multinode_sandbox import account

ANYWHERE = "0.0.0.0/0"
P4D = "p4d.24xlarge"
P_QUOTA = "L-417A185B"


def container(**changes):
    fields = {"vcpus": 1, "memory_mib": 4096, "shared_memory_mib": 2048, "image": account.IMAGE}
    return Container(job_role=account.JOB_ROLE, **fields | changes)


def from_itself(group):
    return [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}]


def unique():
    return f"test-{uuid.uuid4().hex[:12]}"


@dataclass
class Network:
    vpc: str
    subnet: str
    table: str
    group: str
    default_group: str


class Pools:
    def __init__(self, sandbox):
        self.ec2, self.batch, self.iam = (sandbox.client(name) for name in ("ec2", "batch", "iam"))
        self._network = None

    def network(self, zone="us-east-1a"):
        """A VPC of its own, for a test to break."""
        ec2 = self.ec2
        vpc = ec2.create_vpc(CidrBlock="10.1.0.0/16")["Vpc"]["VpcId"]
        table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
        in_vpc = [{"Name": "vpc-id", "Values": [vpc]}]
        default = ec2.describe_security_groups(Filters=in_vpc)["SecurityGroups"][0]["GroupId"]
        group = ec2.create_security_group(GroupName="nodes", Description="nodes", VpcId=vpc)["GroupId"]
        for each in (default, group):
            ec2.authorize_security_group_ingress(GroupId=each, IpPermissions=from_itself(each))
        ec2.authorize_security_group_egress(GroupId=group, IpPermissions=from_itself(group))
        network = Network(vpc, "", table, group, default)
        network.subnet = self.subnet(network, "10.1.0.0/24", zone)
        nat = ec2.create_nat_gateway(SubnetId=network.subnet)["NatGateway"]["NatGatewayId"]
        ec2.create_route(RouteTableId=table, DestinationCidrBlock=ANYWHERE, NatGatewayId=nat)
        return network

    def subnet(self, network, block, zone):
        made = self.ec2.create_subnet(VpcId=network.vpc, CidrBlock=block, AvailabilityZone=zone)["Subnet"]
        self.ec2.associate_route_table(RouteTableId=network.table, SubnetId=made["SubnetId"])
        return made["SubnetId"]

    def placement_group(self, strategy="cluster"):
        return self.ec2.create_placement_group(GroupName=unique(), Strategy=strategy)["PlacementGroup"][
            "GroupName"
        ]

    def environment(self, network=None, *, efa=4, template=None, state="ENABLED", **changes):
        """Four p4d with EFA. With `efa=0` the group is the environment's, and else its interfaces'."""
        self._network = self._network or self.network()
        network, name = network or self._network, unique()
        resources = {
            "type": "EC2",
            "minvCpus": 0,
            "maxvCpus": 4 * 96,
            "instanceTypes": [P4D],
            "instanceRole": "sandbox-instance",
            "subnets": [network.subnet],
            "placementGroup": self.placement_group(),
        }
        if efa:
            interfaces = [
                {"InterfaceType": "efa", "NetworkCardIndex": i, "DeviceIndex": i, "Groups": [network.group]}
                for i in range(efa)
            ]
            data = {"NetworkInterfaces": interfaces, **(template or {})}
            self.ec2.create_launch_template(LaunchTemplateName=name, LaunchTemplateData=data)
            resources["launchTemplate"] = {"launchTemplateName": name}
        else:
            resources["securityGroupIds"] = [network.group]
        resources = {key: value for key, value in (resources | changes).items() if value is not None}
        self.batch.create_compute_environment(
            computeEnvironmentName=name, type="MANAGED", state=state, computeResources=resources
        )
        return name

    def unmanaged_environment(self):
        made = self.batch.create_compute_environment(computeEnvironmentName=unique(), type="UNMANAGED")
        return made["computeEnvironmentName"]

    def queue(self, *environments, **changes):
        order = [{"order": i, "computeEnvironment": name} for i, name in enumerate(environments)]
        fields = {"jobQueueName": unique(), "state": "ENABLED", "priority": 1} | changes
        return self.batch.create_job_queue(computeEnvironmentOrder=order, **fields)["jobQueueName"]

    def fair_share(self, environment):
        policy = self.batch.create_scheduling_policy(name=unique(), fairsharePolicy={"shareDecaySeconds": 60})
        return self.queue(environment, schedulingPolicyArn=policy["arn"])

    def pool(self, network=None, **changes):
        return self.queue(self.environment(network, **changes))

    def role(self, *statements):
        role = self.iam.create_role(RoleName=unique(), AssumeRolePolicyDocument="{}")["Role"]
        document = json.dumps({"Version": "2012-10-17", "Statement": list(statements)})
        self.iam.put_role_policy(RoleName=role["RoleName"], PolicyName="own", PolicyDocument=document)
        return role["Arn"]
