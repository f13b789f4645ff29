"""Where a rank stands in its gang."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """One rank's place. Every node runs the same number of ranks, and rank 0 is on node 0."""

    node_ips: tuple[str, ...]
    main_port: int
    node_rank: int
    local_rank: int
    local_world_size: int
    restart_count: int = 0
    device: str = "cpu"
    backend: str = "gloo"
    sizes: tuple[int, ...] = ()  # under min_nodes: the numbers of nodes that it may have, up to the full one

    @property
    def main_ip(self) -> str:
        return self.node_ips[0]

    @property
    def num_nodes(self) -> int:
        return len(self.node_ips)

    @property
    def world_size(self) -> int:
        return self.num_nodes * self.local_world_size

    @property
    def rank(self) -> int:
        return self.node_rank * self.local_world_size + self.local_rank

    @property
    def is_main(self) -> bool:
        return self.rank == 0
