import shutil

import pytest
from gang_flow import gang_flow

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU and a CUDA build of torch"
    ),
]
WITH_GPUS = {"CUDA_VISIBLE_DEVICES": None}


def test_one_rank_a_gpu_over_nccl_and_its_tensors_open_without_one(local):
    body = """
        import torch, torch.distributed as dist
        model = gang.ddp(torch.nn.Linear(2, 2))
        model(torch.ones(2, device=gang.device)).sum().backward()
        gpus = torch.cuda.device_count()
        report([str(gang.device), gang.local_rank, gang.world_size, gpus, dist.get_backend()])
        self.tensor = torch.ones(2, device=gang.device)
    """
    top = "import torch\ntorch.ones(1, device='cuda')"
    run = local.run(gang_flow(local, body, nodes=1, framework="torch", top=top), "run", env=WITH_GPUS)
    for device, local_rank, world_size, gpus, backend in run.reports():
        assert (device, world_size) == (f"cuda:{local_rank}", gpus) and "nccl" in backend
    assert local.ask('answer = str(Flow("GangFlow").latest_run["train"].task.data.tensor.device)') == "cpu"
