"""Flows on real GPUs, and what the status thread reads from NCCL."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from gang_flow import gang_flow
from harness import WITH_GPUS
from training.ranks import needs_gpus, on_nccl, run_ranks

from metaflow_extensions.multinode.frameworks.torch.pytorch import Torch
from metaflow_extensions.multinode.frameworks.torch.torch_activity import recorder_environment
from metaflow_extensions.multinode.training.group import ensure_process_group, shared_store

SECONDS_OF_CYCLES = 10**10


@needs_gpus(1)
def test_a_flow_gets_one_rank_a_gpu_over_nccl_and_its_tensors_open_without_one(local):
    body = """
        import torch, torch.distributed as dist
        model = gang.ddp(torch.nn.Linear(2, 2))
        model(torch.ones(1, 2, device=gang.device)).sum().backward()
        report([gang.local_rank, str(gang.device), "nccl" in dist.get_backend()])
        self.tensor = torch.ones(2, device=gang.device)
    """
    top = "import torch\ntorch.ones(1, device='cuda')"
    run = local.run(gang_flow(local, body, nodes=1, framework="torch", top=top), "run", env=WITH_GPUS)
    assert sorted(run.reports()) == [[i, f"cuda:{i}", True] for i in range(torch.cuda.device_count())]
    assert local.ask('answer = str(Flow("GangFlow").latest_run["train"].task.data.tensor.device)') == "cpu"


@needs_gpus(1)
def test_a_restart_finds_the_gpu_memory_of_a_rank_and_its_workers_free(local):
    body = """
        import multiprocessing, torch
        if gang.restart_count == 0:
            with open("size", "w") as file:
                file.write(str(torch.cuda.mem_get_info()[0] * 6 // 10))
        held = torch.empty(int(open("size").read()), dtype=torch.uint8, device=gang.device)
        if gang.restart_count == 0:
            multiprocessing.get_context("fork").Process(target=wait_for_ever).start()
            os.kill(os.getpid(), signal.SIGKILL)
        report(held.is_cuda)
    """
    flow = gang_flow(local, body, nodes=1, procs_per_node=1, framework="torch", max_restarts=1)
    assert local.run(flow, "run", env=WITH_GPUS).result


@needs_gpus(2)
def test_a_hang_over_nccl_names_the_rank_that_has_not_arrived(local):
    body = """
        import torch, torch.distributed as dist
        gang.barrier()
        total = torch.ones(1, device=gang.device)
        for count in range(3):
            if (gang.rank, count) == (1, 2):
                wait_for_ever()
            dist.all_reduce(total)
            total.item()
    """
    flow = gang_flow(local, body, nodes=1, procs_per_node=2, framework="torch", hang_timeout=45)
    run = local.run(flow, "run", env=WITH_GPUS, ok=False)
    assert "rank 1 has not arrived; rank 0 waited in all_reduce" in run.root_cause


def watched(topology):
    """A framework that watches the group, as under a card, and a tensor that NCCL has reduced."""
    framework = Torch()
    os.environ.update({**recorder_environment(), **framework.card_environment})
    ensure_process_group(topology)
    tensor = torch.ones(1, device=topology.device)
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    wait_until(lambda: not framework.activity(None).in_collective)
    return framework, tensor


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def be_the_straggler_or_wait(topology):
    framework, tensor = watched(topology)
    if topology.is_main:
        torch.cuda._sleep(SECONDS_OF_CYCLES)
    dist.all_reduce(tensor)
    if topology.is_main:
        assert not framework.activity(None).in_collective
        assert not torch.cuda.current_stream().query(), "the GPU was not held up"
    else:
        wait_until(lambda: framework.activity(None).in_collective)
    torch.cuda.synchronize()


@on_nccl(1, 2)
def test_time_in_a_collective_counts_only_once_the_gpu_has_reached_it(gang):
    run_ranks(be_the_straggler_or_wait, **gang)


def look_from_a_thread(topology):
    framework, tensor = watched(topology)
    store = shared_store(topology, "test")
    if topology.is_main:
        store.wait(["looked"])
    dist.all_reduce(tensor)
    if not topology.is_main:
        with ThreadPoolExecutor() as threads:
            assert any(trail.is_pending for trail in threads.submit(framework.trails).result())
        store.set("looked", "yes")
    torch.cuda.synchronize()
    return [torch._C._cuda_hasPrimaryContext(index) for index in range(2)]


@on_nccl(2)
def test_reading_a_pending_collective_from_a_thread_puts_no_context_on_gpu_0(gang):
    assert run_ranks(look_from_a_thread, **gang) == [[True, False], [False, True]]


def send_a_batch(topology):
    framework, tensor = watched(topology)
    send_or_receive = dist.isend if topology.is_main else dist.irecv
    for work in dist.batch_isend_irecv([dist.P2POp(send_or_receive, tensor, 1 - topology.rank)]):
        work.wait()
    torch.cuda.synchronize()
    return [call for trail in framework.trails() for call in trail.calls]


@on_nccl(2)
def test_a_pipelines_sends_are_not_compared_as_collectives(gang):
    assert run_ranks(send_a_batch, **gang) == [["all_reduce of 1 float32"]] * 2
