import html
import json
import re

import browser
import pytest
from gang_flow import card_data, card_pages, gang_flow

CARD = ["@card(type='multinode')"]
MARKUP = "<img src=x onerror=document.title='owned'> **bold**"
FAILS_TWICE = f"""
    for i in range(50):
        gang.log(loss=1 / (i + 1), note={MARKUP!r}, **{{{MARKUP!r}: i}})
    if gang.rank == 0:
        open(f"logged-{{gang.restart_count}}", "w").close()
    else:
        wait_for_file(f"logged-{{gang.restart_count}}")
        raise ValueError({MARKUP!r})
"""


@pytest.fixture(scope="module")
def failed_pages(shared_local):
    shared_local.run(
        gang_flow(shared_local, FAILS_TWICE, above=CARD, max_restarts=1),
        "run",
        ok=False,
        env={"METAFLOW_MULTINODE_PRICE": "36000"},
    )
    return card_pages(shared_local)


def parts(page):
    return {part["id"]: part for part in json.loads(card_data(page))["components"][0]["contents"]}


@pytest.mark.core
def test_every_node_of_a_failed_gang_has_the_card(failed_pages):
    assert len(failed_pages) == 2
    for card in map(parts, failed_pages):
        summary = dict(zip(card["summary"]["columns"], card["summary"]["data"][0], strict=True))
        assert [summary[name] for name in ("State", "Nodes", "Ranks", "Restarts")] == [
            "failed",
            "2",
            "2",
            "1",
        ]
        assert summary["Goodput"] == "0.0%" and float(summary["Estimated cost"].removeprefix("$")) > 0
        assert [use for use, *_ in card["uses"]["data"]] == ["lost to failures", "starting", "restarting"]
        assert "Root cause: node 1, rank 1" in card["cause"]["data"]
        phases = [span["phase"] for span in card["timeline"]["spec"]["data"]["values"]]
        assert phases == ["starting", "training", "restarting", "training"]
        points = card["curves"]["spec"]["data"]["values"]
        assert [p["value"] for p in points if p["metric"] == "loss" and p["step"] == 4] == [0.25, 0.25]


@pytest.mark.slow
def test_browser_draws_the_card_and_users_text_stays_text(failed_pages, tmp_path):
    (tmp_path / "card.html").write_text(failed_pages[0])
    document = re.sub(
        r"<(script|style).*?</\1>", "", browser.rendered(tmp_path / "card.html"), flags=re.DOTALL
    )
    chart_widths = re.findall(r'class="marks"[^>]* width="(\d+)"', document)
    assert [int(width) > 500 for width in chart_widths] == [True] * 3
    assert "<title>owned" not in document and "<strong>bold" not in document
    assert not re.search(r'<img src="?x', re.sub(r'aria-label="[^"]*"', "", document))
    text = html.unescape(re.sub(r"<[^>]*>", "", document))
    assert f"raised ValueError: {MARKUP}" in text and f"note {MARKUP}" in text


@pytest.mark.slow
def test_progress_line_and_card_are_live_and_a_users_card_stands_beside_it(local):
    body = """
        from pathlib import Path
        from metaflow.cards import Markdown
        current.card.append(Markdown("the user's own"))
        gang.log(step=7, loss=0.5)
        while not list(Path(".metaflow/mf.cards").rglob("multinode*.html")):
            time.sleep(0.1)
        print("CARD IS THERE")
        wait_for_file("seen")
        gang.log(step=9, loss=0.25)
    """
    flow = gang_flow(local, body, above=[*CARD, "@card(type='blank')"])
    run = local.start(flow, "run", env={"METAFLOW_MULTINODE_PROGRESS_INTERVAL": "0.5"})
    run.wait_for("Step 7, loss 0.5")
    run.wait_for("CARD IS THERE")
    (live,) = card_pages(local, "multinode", nodes=1)
    assert "Realtime Updatable" in live and "cause" not in parts(live)
    (local.folder / "seen").touch()
    assert re.findall(r"Step (\d+),.*loss (\S+)", run.finish().output) == [("7", "0.5"), ("9", "0.25")]
    cards = {"the user's own" in card_data(page): page for page in card_pages(local, nodes=1)}
    assert len(cards) == 2 and parts(cards[False])["summary"]["data"][0][0] == "succeeded"
