"""What a user reads about checkpoints in a real run."""

import json

import pytest
from gang_flow import gang_flow
from safetensors.numpy import load_file


def test_a_gang_that_diverges_fails_and_is_resumed_from_its_last_sound_checkpoint(local):
    body = """
        import torch
        model = gang.ddp(torch.nn.Linear(2, 2))
        if state := gang.restore(model=model):
            self.state = state
        else:
            gang.checkpoint(model=model, step=1)
            for _ in range(2):
                gang.checkpoint(best=model)
            model.module.bias.data.fill_(float("nan"))
            gang.checkpoint(model=model, step=2, background=True)
    """
    flow = gang_flow(local, body, framework="torch", join="report(inputs[1].state)")
    first = local.run(flow, "run", ok=False)
    assert "'model/bias' has turned to NaN" in first.root_cause and "Restored" not in first.output
    second = local.run(flow, "resume")
    assert second.result == {"step": 1}
    [line] = [line for line in second.output.splitlines() if "Restored checkpoint 00000001-" in line]
    assert f"of run {first.run_id}. To start afresh, use `run` instead of `resume`." in line


@pytest.mark.slow
def test_a_run_that_only_the_datastore_knows_is_listed_exported_and_continued(cloud):
    body = """
        import torch
        model = torch.nn.Linear(1, 1, bias=False)
        self.start_state = gang.restore(os.environ["SOURCE"], "best", model=model)
        self.weight = model.weight.item()
        for step in range(4):
            model.weight.data.fill_(step)
            gang.checkpoint("best" if step == 1 else None, model=model, step=step)
        self.steps = [gang.restore(*which, model=model)["step"] for which in ([], ["best"], ["No/1/train"])]
    """
    join = """
        from metaflow_extensions.multinode.api import read_checkpoint
        best = read_checkpoint(inputs[1], which="best")["model"]["weight"].item()
        report([inputs[1].start_state, inputs[1].weight, inputs[1].steps, best])
    """
    flow = gang_flow(cloud, body, framework="torch", join=join)
    first = cloud.run(flow, "run", env={"SOURCE": ""})
    assert first.result[0] == {} and first.result[2:] == [[3, 1, 3], 1]
    source, command = f"GangFlow/{first.run_id}/train/", ("-m", "metaflow.cmd.main_cli", "multinode")
    listing = cloud.spawn(*command, "checkpoints", source, "--json").finish()
    listed = json.loads(listing.output.splitlines()[-1])
    assert [each["tag"] for each in listed] == [None, None, "best"] and listed[0]["run"] == first.run_id

    (cloud.folder / ".metaflow" / "GangFlow").rename(cloud.folder / "forgotten")
    cloud.spawn(*command, "export", source, "out", "--which", listed[1]["id"]).finish()
    assert load_file(cloud.folder / "out" / "model.safetensors")["weight"].item() == 2
    second = cloud.run(flow, "run", env={"SOURCE": source})
    assert second.result[:2] == [{"step": 1}, 1]
    assert f"of run {first.run_id}. The gang has none of its own yet." in second.output
