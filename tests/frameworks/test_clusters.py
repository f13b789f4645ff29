"""Ray and Dask: one cluster over the gang, for as long as the body runs."""

import json
import re

import pytest
import torch
from frameworks.support import artifacts, digits, train_alone, two_listed_gpus
from gang_flow import failures_in_turn, gang_flow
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
RAY = """
    import probe, psutil, ray
    ray.init()
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
    on = lambda node: NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    run = lambda function, node: ray.get(ray.remote(function).options(scheduling_strategy=on(node)).remote())
    head, other = sorted(ray.nodes(), key=lambda node: "node:__internal_head__" not in node["Resources"])
    raylet = psutil.Process(run(lambda: os.getppid(), other))
    report(raylet.pid, "SERVER")
"""
RAYS_LOOKS = """
    wrong = os.environ | {"RAY_AUTH_TOKEN": "wrong"}
    connect = [sys.executable, "-c", "import ray; ray.init()"]
    stranger = subprocess.run(connect, env=wrong, capture_output=True)
    report([[run(probe.look, node)[0] for node in (head, other)], stranger.stderr.decode()])
"""
DASK = """
    import psutil
    worker = psutil.Process(gang.client.submit(os.getpid, workers=["rank-{}"]).result())
    report(worker.pid, "SERVER")
"""
FAIL = '    raise ValueError("the first try")'


def test_pbt_hands_the_best_trials_weights_to_the_worst(on_batch):
    # A trial takes every core, so the other waits for its ranks instead of starting more.
    source, all_cores = (EXAMPLES / "ray_pbt.py").read_text(), 'ray.nodes()[0]["Resources"]["CPU"]'
    source, changes = re.subn(r'(num_cpus=|"CPU": )1,', rf"\1{all_cores},", source)
    assert changes == 2
    run = on_batch.run(on_batch.workspace.write("flow.py", source), "--rates", "0.001,0.5", "--epochs", 2)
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


def assert_blamed(rounds, causes):
    """Each round has a new cluster."""
    for name, (node, words) in causes.items():
        assert rounds[name].cause.startswith(f"node {node}, rank") and words in rounds[name].cause
    output = "".join(each.output for each in rounds.values())
    assert len(set(re.findall(r"SERVER (\d+)", output))) == len(rounds)
    assert "*** SIGTERM received" not in output


def test_ray_spans_the_gang_behind_a_token_and_a_failed_body_or_a_lost_raylet_is_the_cause(local):
    local.write("probe.py", PROBE)
    bodies = {"body": RAY + RAYS_LOOKS + FAIL, "raylet": f"{RAY}    raylet.kill(), wait_for_ever()"}
    rounds = failures_in_turn(local, bodies, framework="ray", procs_per_node=2)
    assert_blamed(rounds, {"body": (0, "the first try"), "raylet": (1, "Ray's raylet was killed by SIGKILL")})
    seen, refusal = json.loads(re.search("RESULT (.*)", rounds["body"].output)[1])
    assert seen == [[], []] and "AuthenticationError" in refusal


def test_a_failed_body_or_a_lost_part_of_dask_is_the_cause(local):
    lost = "Dask worker was killed by SIGKILL"
    cases = {
        "body": (0, FAIL, "ValueError: the first try"),
        "worker": (1, "    worker.kill(), wait_for_ever()", lost),
        "main worker": (0, "    worker.kill(), wait_for_ever()", lost),
        "rank": (1, "    worker.parent().kill(), wait_for_ever()", "by SIGKILL before the step returned"),
    }
    bodies = {name: DASK.format(node) + end for name, (node, end, _) in cases.items()}
    rounds = failures_in_turn(local, bodies, framework="dask")
    assert_blamed(rounds, {name: (node, words) for name, (node, _, words) in cases.items()})
