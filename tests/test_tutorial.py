"""Follows docs/tutorial.md as a reader would.

A `python` block is the file that its first line names, a `diff` block edits flow.py, an `sh` block is a
command, and the `text` block after it has lines of that command's output.
"""

import os
import re
import sysconfig

import pytest
from harness import ROOT, Command

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / "tutorial.md").read_text(), re.M | re.S)


def apply_diff(source, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert source.count(before) == 1, hunk
        source = source.replace(before, after)
    return source


def follow(workspace, *, in_sandbox):
    """Make every edit, and run either the local commands or the sandbox's. Returns how many ran."""
    env = workspace.env | {"PATH": sysconfig.get_path("scripts") + os.pathsep + workspace.env["PATH"]}
    ran = 0
    for index, (kind, text) in enumerate(BLOCKS):
        if kind == "python":
            workspace.write(re.match(r"# (\S+)", text)[1], text)
        elif kind == "diff":
            workspace.write("flow.py", apply_diff((workspace.folder / "flow.py").read_text(), text))
        elif kind == "sh" and text.startswith("metaflow multinode sandbox") == in_sandbox:
            next_kind, shown = BLOCKS[index + 1]
            assert next_kind == "text", text
            command = Command(["sh", "-c", text], workspace.folder, env).finish(ok="Root cause" not in shown)
            for line in shown.splitlines():
                assert re.search(".*".join(map(re.escape, line.split("..."))), command.output), command.output
            ran += 1
    return ran


@pytest.mark.slow
def test_from_a_script_to_a_gang_that_recovers(local):
    assert follow(local, in_sandbox=False) == 5


@pytest.mark.slow
def test_on_batch_and_on_a_schedule(local):
    assert follow(local, in_sandbox=True) == 2
