"""Notices ranks that each train on their own share of the rows, and share nothing of what they learn."""

import logging

import torch.distributed as dist
from torch.optim import Optimizer

from ..gang.errors import GangError
from ..gang.topology import Topology
from .passes import collectives_of

LOADERS_GROUP = "multinode_loader"  # Its collectives carry no gradients.
STEPS = 3
_ALONE = (
    f"The ranks have taken {STEPS} optimizer steps without communicating, so each trains a model of its own "
    "on its share of the rows. Write `model = gang.ddp(model)` and call that model, or give your trainer its "
    "distributed settings."
)


class Solitude:
    """Watches a loader's first steps.

    Local SGD and ensembles begin in just this way. So it refuses only where a step is that of the whole gang.
    """

    def __init__(self, topology: Topology, has_global_batch: bool) -> None:
        self._is_main, self._refuses = topology.is_main, has_global_batch
        self._collectives: list[int] = []  # at each step

    def step(self, optimizer: Optimizer) -> None:
        trained = (each for group in optimizer.param_groups for each in group["params"])
        if len(self._collectives) == STEPS or all(each.grad is None for each in trained):
            return
        groups = (each for each in dist.distributed_c10d._world.pg_map if each.group_desc != LOADERS_GROUP)
        self._collectives.append(sum(map(collectives_of, groups)))
        if self._collectives != self._collectives[:1] * STEPS:
            return
        if self._refuses:
            raise GangError(f"{_ALONE} If they are meant to, pass batch_size in place of global_batch_size.")
        if self._is_main:
            logging.getLogger(__name__).warning(
                f"Warning: {_ALONE} Under local SGD, this is as it should be."
            )
