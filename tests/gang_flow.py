"""Writes the flow that most tests need: a foreach, a gang with the test's own body, and a join."""

import base64
import re
import textwrap
from typing import NamedTuple

TEMPLATE = """\
import json, os, signal, subprocess, sys, threading, time
import metaflow
from metaflow import FlowSpec, Parameter, card, catch, current, environment, multinode, retry, step, timeout


def report(value, label="RESULT"):
    print(label, json.dumps(value))


def wait_for_ever():
    threading.Event().wait()


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.02)


{top}


class GangFlow(FlowSpec):
    @step
    def start(self):
{start}
        self.items = {items}
        self.next(self.train, foreach="items")

{decorators}
    @step
    def train(self):
        gang = current.multinode
{body}
        self.next(self.join)

    @step
    def join(self, inputs):
{join}
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    GangFlow()
"""


def gang_flow(
    workspace, body="", *, nodes=2, items=None, above=(), below=(), start="", join="", top="", **options
):
    """`options` go to @multinode, and `above` and `below` are the decorators around it.

    The framework is "none" unless a test asks for torch, whose import is most of a short run.
    """
    arguments = ", ".join(f"{name}={value!r}" for name, value in ({"framework": "none"} | options).items())
    source = TEMPLATE.format(
        top=textwrap.dedent(top),
        start=_indent(start),
        items=items or f"list(range({nodes}))",
        decorators="\n".join(f"    {line}" for line in (*above, f"@multinode({arguments})", *below)),
        body=_indent(body),
        join=_indent(join),
    )
    (workspace.folder / "flow.py").write_text(source)
    return "flow.py"


def in_turn(bodies):
    """A body that is the first of these, and after each restart the next."""
    return "".join(
        f"if gang.restart_count == {number}:\n{_indent(body)}\n" for number, body in enumerate(bodies)
    )


class Round(NamedTuple):
    cause: str
    output: str


def failures_in_turn(workspace, bodies, env=None, **options):
    """What a gang says as each body fails, by name. Each gets a round, which costs far less than a run."""
    rounds = in_turn(bodies.values())
    run = workspace.run(
        gang_flow(workspace, rounds, max_restarts=len(bodies) - 1, **options), "run", env=env, ok=False
    )
    *earlier, last = run.output.split("Restarting all ranks")
    assert len(earlier) == len(bodies) - 1 and "/join/" not in run.raw, run.output
    found = [Round(output.split("Failure: ", 1)[1], output) for output in earlier]
    return dict(zip(bodies, [*found, Round(run.root_cause.removeprefix("Root cause: "), last)], strict=True))


def card_pages(workspace, card_type=None, nodes=None):
    """The HTML of the cards of all nodes, or of the first few."""
    return workspace.ask(f"""
        from metaflow.cards import get_cards
        tasks = sorted(Flow("GangFlow").latest_run["train"], key=lambda task: task.id)[:{nodes}]
        answer = [card.get() for task in tasks for card in get_cards(task, type={card_type!r})]
    """)


def card_data(page):
    """The JSON that a card's page is drawn from."""
    return base64.b64decode(re.search(r'__MF_DATA__\["[^"]+"\] = "([^"]+)"', page)[1]).decode()


def _indent(code):
    return textwrap.indent(textwrap.dedent(code), " " * 8)
