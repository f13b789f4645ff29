"""Under min_nodes, Hugging Face and Lightning take the steps of a fixed gang of the full size."""

import re

import pytest
from frameworks.support import QUIET
from gang_flow import gang_flow

BODY = """
    import resized_trainers as cases
    if gang.num_nodes == 3:
        report(cases.without_min_nodes(), "FIXED")
        report(cases.from_the_start())
        gang.save_folder()
        print("SAVED")
        wait_for_ever()
    report(cases.resumed())
    report((gang.folder() / f"steps{gang.num_nodes}" / "step=4.ckpt").exists(), "AGAIN")
    if gang.num_nodes == 2:
        report(cases.places_to_grow(), "OFFERS")
        cases.hugging_face("odd", gradient_accumulation_steps=1)
    report(cases.refusals(), "REFUSED")
"""
REFUSALS = [
    *["had 24 rows in a step, and now there would be 72"] * 2,
    "Set ignore_data_skip=False",
    "Set use_seedable_sampler=True",
    "With a stream, a sampler or a loader of your own, use gang.loader",
    "With limit_train_batches",
    "Multiply the loss by trainer.train_dataloader.weight",
]


@pytest.mark.slow
def test_three_nodes_become_two_and_then_one(local):
    local.add("preloading.py")
    local.add("trainer_cases.py")
    local.add("resized_trainers.py")
    flow = gang_flow(local, BODY, nodes=3, framework="preloading:Trainers", min_nodes=1, max_restarts=1)
    run = local.start(flow, "run", env=QUIET)
    run.wait_for("SAVED", 3)
    local.titled("node 2").kill()
    run.finish()

    fixed, ranks = run.reports("FIXED")[0], run.reports()
    assert len(ranks) == 3 + 2 + 1
    for found in ranks:
        for library, expected in fixed.items():
            assert found[library] == [pytest.approx(expected, abs=1e-6)] * len(found[library])
    assert run.reports("AGAIN") == [False] * 3
    # A save at the end of training is no place to grow.
    assert run.reports("OFFERS") == [[2, 2, pytest.approx(fixed["lightning"], abs=1e-6)]] * 2
    assert re.search(r"goes from 2 to 1 .* same steps on 1 or 3 node\(s\), and not on 2", run.output)
    for words, text in zip(REFUSALS, *run.reports("REFUSED"), strict=True):
        assert words in text
