import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.machine.network import interface_environment

SCRIPT = """
    import torch, torch.distributed as dist
    dist.init_process_group()
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    print("SCRIPT", total.item())
    dist.destroy_process_group()
"""
BODY = """
    import psutil, runpy, torch, torch.distributed as dist
    # One new Python is enough, and each takes seconds to import torch.
    subprocess.run([sys.executable, "script.py"], check=True) if gang.is_main else runpy.run_path("script.py")
    gang.new_rendezvous()
    dist.init_process_group(gang.backend)
    rows = torch.utils.data.DataLoader(range(4), num_workers=2)
    run = psutil.Process().parent()
    sockets = [s for process in run.children(recursive=True) for s in process.net_connections()]
    report({
        "env": dict(os.environ),
        "place": [gang.rank, gang.node_rank, gang.local_rank, gang.world_size, gang.is_main],
        "device": str(gang.device),
        "main": [gang.main_ip, gang.main_port],
        "backend": dist.get_backend(),
        "rows": [row.item() for row in rows],
        "collectives": [gang.gather(gang.rank), gang.broadcast(f"from {gang.rank}")],
        "listening": [s.laddr.ip for s in sockets if s.status == "LISTEN"],
    })
    gang.barrier()
"""
INTERFACES = {"lo": "127.0.0.1", "ecs-eth0": "169.254.172.2", "ens6": "10.0.3.7"}


@pytest.fixture(scope="module")
def run(shared_local):
    shared_local.write("script.py", SCRIPT)
    flow = gang_flow(shared_local, BODY, framework="torch", procs_per_node=2)
    return shared_local.run(flow, "run", env={"NCCL_SOCKET_IFNAME": "=lo"})


@pytest.fixture
def ranks(run):
    return sorted(run.reports(), key=lambda seen: seen["place"])


def test_ranks_get_torchruns_environment(ranks):
    assert [seen["place"] for seen in ranks] == [[r, r // 2, r % 2, 4, r == 0] for r in range(4)]
    assert {seen["device"] for seen in ranks} == {"cpu"}
    for rank, seen in enumerate(ranks):
        expected = {
            "MASTER_ADDR": seen["main"][0],
            "MASTER_PORT": seen["main"][1],
            "RANK": rank,
            "WORLD_SIZE": 4,
            "LOCAL_RANK": rank % 2,
            "LOCAL_WORLD_SIZE": 2,
            "GROUP_RANK": rank // 2,
            "NODE_RANK": rank // 2,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "=lo",
        }
        assert {name: seen["env"][name] for name in expected} == {k: str(v) for k, v in expected.items()}
        assert int(seen["env"]["OMP_NUM_THREADS"]) >= 1


def test_torchrun_script_and_then_the_step_itself_form_groups(run, ranks):
    assert run.reports("SCRIPT") == [6] * 4
    assert [seen["collectives"] for seen in ranks] == [[[0, 1, 2, 3], "from 0"]] * 4


def test_backend_is_gloo_without_gpus_and_is_logged(run, ranks):
    assert "2 nodes x 2 ranks (CPU, gloo)" in run.output
    assert {seen["backend"] for seen in ranks} == {"gloo"}


def test_data_loader_workers_run_inside_a_rank(ranks):
    assert [seen["rows"] for seen in ranks] == [[0, 1, 2, 3]] * 4


def test_local_gang_listens_on_loopback_only(ranks):
    assert {address for seen in ranks for address in seen["listening"]} == {"127.0.0.1"}


def test_interface_is_the_one_that_reaches_the_main_node():
    chosen = interface_environment("10.0.3.7", INTERFACES, {})
    assert chosen == {"GLOO_SOCKET_IFNAME": "ens6", "NCCL_SOCKET_IFNAME": "ens6"}


def test_users_exclusions_never_leave_nccl_the_link_local_interface():
    chosen = interface_environment("10.0.3.7", INTERFACES, {"NCCL_SOCKET_IFNAME": "^docker,lo"})
    assert chosen["NCCL_SOCKET_IFNAME"] == "^docker,lo,ecs-eth0"


@pytest.mark.parametrize(
    ("variable", "value"),
    [("NCCL_SOCKET_IFNAME", "eth0"), ("NCCL_SOCKET_IFNAME", "=ens"), ("GLOO_SOCKET_IFNAME", "^lo")],
)
def test_users_interface_that_matches_nothing_is_refused(variable, value):
    with pytest.raises(GangError, match=r"matches no network interface.*ens6"):
        interface_environment("10.0.3.7", INTERFACES, {variable: value})


def test_wrong_interface_fails_before_user_code(local):
    run = local.run(gang_flow(local, "print('BODY')"), "run", env={"GLOO_SOCKET_IFNAME": "eth9"}, ok=False)
    assert "GLOO_SOCKET_IFNAME=eth9 matches no network interface" in run.root_cause
    assert "BODY" not in run.output
