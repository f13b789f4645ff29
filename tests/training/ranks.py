"""Run a test function as the ranks of a gang: real processes, on gloo over loopback."""

import multiprocessing
import os
import pickle
import runpy
import socket
import traceback
from multiprocessing.connection import wait

import pytest
import torch
from torch import nn

from metaflow_extensions.multinode.frameworks.torch import torch_store
from metaflow_extensions.multinode.gang.topology import Topology

DEADLINE_S = 120
KILLED = "killed"

# Importing torch is the whole cost of a rank, so all ranks are forks of one process that has done it.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "numpy.random",
        "torch.testing",
        "metaflow_extensions.multinode.training.checkpoint",
        "metaflow_extensions.multinode.training.parallel",
    ]
)


def gpu_marks(count):
    is_short = torch.cuda.device_count() < count
    return [pytest.mark.gpu, pytest.mark.skipif(is_short, reason=f"needs {count} NVIDIA GPU(s)")]


def needs_gpus(count):
    """Mark a test `gpu`, and skip it on a machine with fewer than `count`."""
    gpu, skip = gpu_marks(count)
    return lambda test: gpu(skip(test))


def on_nccl(*counts):
    """Run a test for each number of ranks with a GPU each. Its `gang` holds the options of `run_ranks`."""
    gangs = [{"nodes": n, "devices": [f"cuda:{i}" for i in range(n)], "backend": "nccl"} for n in counts]
    cases = [
        pytest.param(gang, marks=gpu_marks(count), id=f"{count} GPU{'s' * (count > 1)}")
        for count, gang in zip(counts, gangs, strict=True)
    ]
    return pytest.mark.parametrize("gang", cases)


def alone():
    """The topology of a gang of one, for checks that must fail before any collective."""
    return Topology(("127.0.0.1",), 0, 0, 0, 1)


def run_ranks(function, *args, nodes=2, procs=1, devices=None, backend="gloo", may_die=False):
    """Call `function(topology, *args)` on every rank, and return the results in rank order.

    With `may_die`, the death of one rank ends all, and those that had not returned give KILLED.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = torch_store.host(listener)
    # An import in the fork server may have touched CUDA, which then does not survive a fork.
    context = multiprocessing.get_context("spawn") if devices else _context
    processes, pending = [], {}
    results = [KILLED] * (nodes * procs)
    try:
        for rank in range(nodes * procs):
            device = devices[rank] if devices else "cpu"
            topology = Topology(("127.0.0.1",) * nodes, port, *divmod(rank, procs), procs, 0, device, backend)
            reader, writer = context.Pipe(duplex=False)
            call = (function.__code__.co_filename, function.__name__, pickle.dumps(args))
            process = context.Process(target=_rank_main, args=(topology, writer, *call))
            process.start()
            processes.append(process)
            writer.close()
            pending[reader] = rank
        while pending:
            ready = wait(list(pending), DEADLINE_S)
            assert ready, f"ranks {sorted(pending.values())} hang"
            rank = pending.pop(ready[0])
            try:
                failure, results[rank] = pickle.loads(ready[0].recv_bytes())
            except EOFError:
                assert may_die, f"rank {rank} died"
                break
            if failure and may_die:
                results[rank] = KILLED
            else:
                assert not failure, f"rank {rank} failed:\n{failure}"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
        del store


def _rank_main(topology, pipe, path, name, args):
    os.environ.update(
        MASTER_ADDR=topology.main_ip,
        MASTER_PORT=str(topology.main_port),
        RANK=str(topology.rank),
        WORLD_SIZE=str(topology.world_size),
        LOCAL_RANK=str(topology.local_rank),
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader workers, as in a real rank
    torch.set_num_threads(1)
    try:
        reply = pickle.dumps((None, runpy.run_path(path)[name](topology, *pickle.loads(args))))
    except BaseException:
        reply = pickle.dumps((traceback.format_exc(), None))
    pipe.send_bytes(reply)
    # Stay until the test ends all ranks, so that none sees a peer's connection close.
    multiprocessing.parent_process().join()
    os._exit(0)


def make_model(seed=0, width=8):
    """A small float64 network. Its last layer has fewer rows than four ranks, so one shard is empty."""
    torch.manual_seed(seed)
    layers = [nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 7), nn.Tanh(), nn.Linear(7, 3)]
    return nn.Sequential(*layers).double()


def train(model, optimizer, steps, part=0, parts=1):
    """Take the given steps, each on one part of a batch that depends on the step alone."""
    device = next(model.parameters()).device
    for step in steps:
        batch = torch.randn(12, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
        rows = batch.chunk(parts)[part].to(device)
        optimizer.zero_grad()
        output = model(rows[:, :5])  # on the GPU even if the parameters are offloaded
        nn.functional.mse_loss(output, rows[:, 5:].to(output.device)).backward()
        optimizer.step()


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def trained_alone(steps):
    """The weights that one process reaches on the whole batches."""
    model = make_model()
    train(model, adam(model), range(steps))
    return dict(model.state_dict())


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
