"""What EC2's GPU instance types offer a container."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InstanceType:
    name: str
    vcpus: int
    memory_mib: int
    gpus: int
    efa_interfaces: int

    @property
    def usable_memory_mib(self) -> int:
        """The kernel and ECS keep some, and a job that asks for more waits for ever.

        TorchX gets 96% of the large GPU types. Some others lose over 5%, and Karpenter allows for 7.5%.
        """
        share = 0.95 if self.name in KNOWN else 0.925
        return min(int(self.memory_mib * share), self.memory_mib - 512)


# For users who may not call EC2, and for the types that EC2 no longer describes.
KNOWN = {
    known.name: known
    for known in (
        InstanceType("p3.2xlarge", 8, 62464, 1, 0),
        InstanceType("p3.8xlarge", 32, 249856, 4, 0),
        InstanceType("p3.16xlarge", 64, 499712, 8, 0),
        InstanceType("p3dn.24xlarge", 96, 786432, 8, 1),
        InstanceType("p4d.24xlarge", 96, 1179648, 8, 4),
        InstanceType("p4de.24xlarge", 96, 1179648, 8, 4),
        InstanceType("p5.4xlarge", 16, 262144, 1, 1),
        InstanceType("p5.48xlarge", 192, 2097152, 8, 32),
        InstanceType("p5e.48xlarge", 192, 2097152, 8, 32),
        InstanceType("p5en.48xlarge", 192, 2097152, 8, 16),
    )
}
