"""What a user reads about checkpoints in a real run."""

from gang_flow import gang_flow


def test_a_resumed_run_is_told_what_it_restored_and_what_was_not_saved(local):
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
            gang.checkpoint(model=model, step=2)
            gang.barrier()
            raise ValueError("diverged")
    """
    flow = gang_flow(local, body, framework="torch", join="report(inputs[1].state)")
    first = local.run(flow, "run", ok=False)
    assert "'model/bias' has turned to NaN" in first.output and "Restored" not in first.output
    second = local.run(flow, "resume")
    assert second.result == {"step": 1}
    [line] = [line for line in second.output.splitlines() if "Restored checkpoint 00000001-" in line]
    assert f"of run {first.run_id}. To start afresh, use `run` instead of `resume`." in line
