"""Ray and Dask: one cluster over the gang, for as long as the body runs."""

import pytest
import torch
from frameworks.support import artifacts, digits, train_alone, two_listed_gpus
from gang_flow import gang_flow
from harness import EXAMPLES
from sklearn.datasets import load_digits

pytestmark = pytest.mark.slow

# A module beside the flow, which the workers have to import.
PROBE = """
    import os

    def look():
        torchrun = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"}
        return sorted(torchrun & os.environ.keys()), os.environ["CUDA_VISIBLE_DEVICES"]
"""
# Each leaves `pid`: the raylet or the Dask worker of one node.
FIND_SERVER = {
    "ray": """
        import psutil, ray
        ray.init()
        is_head = lambda node: "node:__internal_head__" in node["Resources"]
        (node,) = [node for node in ray.nodes() if is_head(node) == ({node} == 0)]
        pin = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        pid = ray.get(ray.remote(lambda: os.getppid()).options(scheduling_strategy=pin).remote())
        assert psutil.Process(pid).name() == "raylet"
    """,
    "dask": """
        import psutil
        pid = gang.client.submit(os.getpid, workers=["rank-{node}"]).result()
    """,
}


def test_pbt_hands_the_best_trials_weights_to_the_worst(on_batch):
    run = on_batch.run(EXAMPLES / "ray_pbt.py", "--rates", "0.001,0.5", "--epochs", 2)
    (end,) = artifacts(on_batch.workspace, "PbtFlow", "end", "trials")

    worst, best = sorted(end["trials"], key=lambda trial: trial["trial_id"])
    assert best["lineage"] == [(best["trial_id"], 0.5)] * 2
    assert [trial_id for trial_id, _ in worst["lineage"]] == [best["trial_id"], worst["trial_id"]]
    assert worst["lineage"][1][1] not in (0.001, 0.5)
    for trial in (worst, best):
        model = torch.nn.Linear(64, 10, bias=False)
        torch.nn.init.zeros_(model.weight)
        train_alone(model, *digits(1600), [rate for _, rate in trial["lineage"]], batch_size=160)
        torch.testing.assert_close(torch.tensor(trial["weights"]), model.weight.T)
        assert trial["nodes"] == 2
    assert "Raylet is terminated" not in run.output
    stored = on_batch.aws.client("s3").list_objects_v2(Bucket="metaflow-sandbox", Prefix="data/tune/")
    assert any(item["Key"].endswith("/state") for item in stored["Contents"])
    assert not [url for url in on_batch.aws.blocked_requests() if "ray.io" in url or "google" in url]


def test_ray_spans_the_gang_behind_a_token_and_without_torchruns_variables(local):
    local.write("probe.py", PROBE)
    body = """
        import probe, ray, subprocess
        ray.init()
        on = lambda node: ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        look = ray.remote(probe.look)
        nodes = [node["NodeID"] for node in ray.nodes()]
        seen = ray.get([look.options(scheduling_strategy=on(node)).remote() for node in nodes])
        wrong = os.environ | {"RAY_AUTH_TOKEN": "wrong"}
        connect = [sys.executable, "-c", "import ray; ray.init()"]
        stranger = subprocess.run(connect, env=wrong, capture_output=True)
        report([[names for names, _ in seen], stranger.stderr.decode()])
    """
    seen, refusal = local.run(gang_flow(local, body, framework="ray", procs_per_node=2), "run").result
    assert seen == [[], []]
    assert "AuthenticationError" in refusal


def test_dask_workers_run_dataloaders_with_worker_processes(on_batch):
    on_batch.run(EXAMPLES / "dask_dataloader.py")
    (end,) = artifacts(on_batch.workspace, "DaskFlow", "end", "parts", "mean_image")

    assert end["mean_image"] == pytest.approx(load_digits().data.mean(axis=0))
    assert sorted((part["worker"], part["loaders"]) for part in end["parts"]) == [
        ("rank-0", 2),
        ("rank-1", 2),
    ]


def test_each_dask_worker_has_one_gpu_and_none_of_torchruns_variables(local):
    local.write("probe.py", PROBE)
    body = """
        import probe
        os.chdir("/")
        report(sorted(gang.client.run(probe.look).values()))
    """
    run = local.run(gang_flow(local, body, nodes=1, framework="dask"), "run", env=two_listed_gpus(local))
    assert run.result == [[[], "0"], [[], "1"]]


@pytest.mark.parametrize(
    ("framework", "node", "victim", "cause"),
    [
        ("ray", 1, "psutil.Process(pid)", "Ray's raylet was killed by SIGKILL"),
        ("dask", 1, "psutil.Process(pid)", "Dask worker was killed by SIGKILL"),
        ("dask", 0, "psutil.Process(pid)", "Dask worker was killed by SIGKILL"),
        ("dask", 1, "psutil.Process(pid).parent()", "was killed by SIGKILL before the step returned"),
    ],
)
def test_a_lost_part_of_the_cluster_fails_a_body_that_would_wait_for_ever(
    local, framework, node, victim, cause
):
    body = f"""{FIND_SERVER[framework].format(node=node)}
        {victim}.kill()
        wait_for_ever()
    """
    run = local.run(gang_flow(local, body, framework=framework), "run", ok=False)
    assert run.root_cause.startswith(f"Root cause: node {node}, rank {node}")
    assert cause in run.root_cause
    assert "*** SIGTERM received" not in run.output


def test_a_lost_host_fails_a_ray_step_on_batch(on_batch):
    body = """
        import ray
        ray.init()
        print("nodes:", len(ray.nodes()))
        wait_for_ever()
    """
    run = on_batch.start(gang_flow(on_batch.workspace, body, framework="ray"))
    run.wait_for("nodes: 2")
    (job,) = on_batch.aws.jobs(multinode=True)
    on_batch.aws.faults.lose_host(job.id, node=1)
    assert run.finish(ok=False).root_cause.startswith("Root cause: node 1")


@pytest.mark.parametrize("framework", ["ray", "dask"])
def test_a_failed_body_is_the_cause_and_a_restart_gets_a_new_cluster(local, framework):
    body = f"""{FIND_SERVER[framework].format(node=1)}
        report(pid)
        if gang.restart_count == 0:
            raise ValueError("the first try")
    """
    run = local.run(gang_flow(local, body, framework=framework, max_restarts=1), "run")
    assert len(set(run.reports())) == 2
    (failure,) = [line for line in run.output.splitlines() if "Failure:" in line]
    assert "node 0, rank 0" in failure and "ValueError: the first try" in failure
