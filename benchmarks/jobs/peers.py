"""long_training.py under each peer: `python peers.py NAME`. Their waits are cut far below their defaults."""

import gc
import os
import shutil
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import work
from long_training import RANKS, Training
from torch.nn.parallel import DistributedDataParallel

SAVE_EVERY = 100  # steps: under torchrun, better than 50 and 200
PORT = int(os.environ["BENCH_PORT"])
POLL, SILENCE = timedelta(seconds=0.05), timedelta(seconds=0.5)


def torchrun() -> None:
    dist.init_process_group("gloo")
    from_checkpoints()


def from_checkpoints() -> None:
    import torch.distributed.checkpoint as dcp

    def complete() -> list[int]:
        return sorted(int(path.parent.name) for path in saved.glob("*/.metadata"))

    def save_at_intervals() -> None:
        if training.done % SAVE_EVERY == 0:
            dcp.save(training.state.state_dict(), checkpoint_id=saved / str(training.done))
            for old in complete()[:-2] if dist.get_rank() == 0 else ():
                shutil.rmtree(saved / str(old))

    saved, training = Path(work.beside_events("saved")), Training()
    model = DistributedDataParallel(training.model)
    training.done = max(complete(), default=0)
    if training.done:
        dcp.load(training.state.state_dict(), checkpoint_id=saved / str(training.done))
    training.go_on(model, dist.get_rank(), save_at_intervals)


def ray_train() -> None:
    """The head, which is never lost, runs the controller. Spare nodes are in the cluster from the start."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Ray takes 127.0.0.1, and looks for no other address.
        RAY_TRAIN_HEALTH_CHECK_INTERVAL_S=str(SILENCE.total_seconds()),
        RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
        RAY_TRAIN_METRICS_ENABLED="0",
        PYTHONPATH=os.getcwd(),
        HOME=os.getcwd(),
    )
    import ray
    from ray.cluster_utils import Cluster
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    checks = {"initial_delay_ms": 0, "period_ms": 100, "failure_threshold": 3}
    config = {f"health_check_{name}": value for name, value in checks.items()}
    cluster = Cluster()
    cluster.add_node(
        num_cpus=0, include_dashboard=False, _system_config=config | {"enable_metrics_collection": False}
    )
    for node in range(RANKS + int(os.environ["BENCH_SPARES"])):
        os.environ["BENCH_NODE"] = f"ray-{node}"
        cluster.add_node()
    ray.init(cluster.address)
    TorchTrainer(
        from_checkpoints,
        scaling_config=ScalingConfig(num_workers=RANKS),
        run_config=RunConfig(storage_path=os.getcwd(), failure_config=FailureConfig(max_failures=-1)),
    ).fit()


def lighthouse() -> None:
    from torchft.coordination import LighthouseServer

    waits = {"join_timeout_ms": 100, "quorum_tick_ms": 10, "heartbeat_timeout_ms": 500}
    _serving = LighthouseServer(bind=f"127.0.0.1:{PORT}", min_replicas=RANKS, **waits)
    while True:
        time.sleep(3600)


def torchft() -> None:
    """A third replica makes every step with zero gradients, and so can take over with nothing to fetch."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.manager import WorldSizeMode

    training, patience = Training(), timedelta(seconds=60)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = ProcessGroupGloo(timeout=timedelta(seconds=2))

    def in_place() -> object:
        return {"user": {"default": training.state.state_dict()}}

    manager = Manager(
        pg=group,
        state_dict=training.state.state_dict,
        load_state_dict=training.state.load_state_dict,
        checkpoint_transport=PGTransport(group, patience, torch.device("cpu"), state_dict=in_place),
        min_replica_size=RANKS,
        world_size_mode=WorldSizeMode.FIXED_WITH_SPARES,
        init_sync=False,
        replica_id=f"replica_{int(os.environ['BENCH_NODE']):04}",
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{PORT}",
        hostname="127.0.0.1",
    )
    while True:
        manager.start_quorum()
        manager.wait_quorum()
        rank, training.done = manager.participating_rank(), manager.current_step()
        training.compute(training.model, rank or 0)
        # torchft's own DistributedDataParallel fails an assertion when a gloo peer dies.
        gradients = [each.grad for each in training.model.parameters()]
        manager.allreduce(flat := torch.cat([each.flatten() for each in gradients])).wait()
        for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))
        if manager.should_commit():
            training.advance()
            training.note_step(rank)


def nvrx() -> None:
    """A reserve rank takes a dead one's place. Rank 0 keeps its state in its process, and sends it over."""
    from nvidia_resiliency_ext import inprocess
    from nvidia_resiliency_ext.inprocess.rank_assignment import MaxActiveWorldSize, ShiftRanks

    @inprocess.Wrapper(
        store_kwargs={"host_name": "127.0.0.1", "port": PORT},
        rank_assignment=inprocess.Compose(MaxActiveWorldSize(RANKS), ShiftRanks()),
        monitor_thread_interval=POLL,
        monitor_process_interval=POLL,
        progress_watchdog_interval=POLL,
        heartbeat_interval=2 * POLL,
        heartbeat_timeout=SILENCE,
        last_call_wait=timedelta(seconds=0.01),
    )
    def train(call: inprocess.CallWrapper = None) -> None:
        rank = int(os.environ["RANK"])
        own = dist.PrefixStore(str(call.iteration), store)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=RANKS)
        dist.broadcast(done := torch.tensor(training.done), 0)
        for tensor in training.bulk if done else ():
            dist.broadcast(tensor.detach(), 0)
        training.done, model = int(done), DistributedDataParallel(training.model)
        while True:
            training.compute(model, rank)
            with call.atomic():
                training.advance()
            training.note_step(rank)

    training = Training()
    store = dist.TCPStore("127.0.0.1", PORT + 1, is_master=os.environ["RANK"] == "0", wait_for_workers=False)
    gc.freeze()  # It collects at each restart.
    train()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
