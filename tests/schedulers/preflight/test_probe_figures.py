import pytest

from metaflow_extensions.multinode.cmd import probe
from metaflow_extensions.multinode.cmd.probe import require_efa_in_use
from metaflow_extensions.multinode.frameworks.torch.torch_probe import bus_bandwidth, transport_of
from metaflow_extensions.multinode.gang.errors import GangError

EFA = "NCCL INFO NET/OFI Selected provider is efa, fabric is efa (found 4 nics)\n"


@pytest.mark.parametrize(
    ("log", "transport", "is_refused"),
    [
        (EFA + "NCCL INFO Using network Libfabric\n", "NCCL over EFA", False),
        ("NET/OFI Selected Provider is efa\nNCCL INFO Using network AWS Libfabric\n", "NCCL over EFA", False),
        (EFA + "NCCL INFO Using network Socket\n", "NCCL over plain sockets", True),
        ("Selected provider is tcp\nUsing network Libfabric\n", "NCCL over libfabric's tcp provider", True),
        ("NCCL INFO Using network IB\n", "NCCL over IB", False),
    ],
)
def test_the_transport_and_whether_it_wastes_efa(log, transport, is_refused):
    assert transport_of(log) == transport
    figures = {"transports": [transport], "nodes": 2, "has_efa": True}
    require_efa_in_use(figures | {"has_efa": False})
    require_efa_in_use(figures | {"nodes": 1})
    if is_refused:
        with pytest.raises(GangError, match="NCCL did not use it"):
            require_efa_in_use(figures)
    else:
        require_efa_in_use(figures)


def test_bus_bandwidth_counts_what_a_ring_sends_over_each_link():
    assert [bus_bandwidth(800, 2.0, ranks) for ranks in (1, 2, 8)] == [0, 400, 700]


@pytest.mark.parametrize(
    ("in_profile", "instance_type", "image"),
    [
        (None, "p4d.24xlarge", probe.IMAGE),
        (None, "p3dn.24xlarge", probe.V100_IMAGE),
        (probe.IMAGE, "p3dn.24xlarge", probe.V100_IMAGE),
        (probe.IMAGE, "p4d.24xlarge", None),
        ("mine:cu126", "p3dn.24xlarge", None),
    ],
)
def test_the_probe_never_takes_cuda_13_to_a_v100(monkeypatch, in_profile, instance_type, image):
    monkeypatch.setattr(probe.config, "BATCH_CONTAINER_IMAGE", in_profile)
    assert probe.default_image(instance_type) == image
