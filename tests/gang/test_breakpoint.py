"""`breakpoint()` in a rank."""

import os
import pty
import select
import subprocess
import sys
import time

import pytest
from gang_flow import gang_flow
from harness import PATIENCE

BODY = """
    secret = 40 + gang.rank
    if gang.rank == 1:
        breakpoint()
    gang.save_folder()
    self.seen = [secret, gang.restart_count]
"""
JOIN = "report([each.seen for each in inputs])"


class Terminal:
    def __init__(self, workspace, flow, env):
        self._fd, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        command, env = [sys.executable, flow, "run"], workspace.env | env
        self.process = subprocess.Popen(
            command, cwd=workspace.folder, env=env, start_new_session=True, **streams
        )
        os.close(theirs)
        self.shown = ""

    def expect(self, words):
        start = len(self.shown)
        while words not in self.shown[start:]:
            assert select.select([self._fd], [], [], PATIENCE)[0], self.shown
            try:
                self.shown += os.read(self._fd, 65536).decode(errors="replace")
            except OSError:
                pytest.fail(f"It ended without {words!r}:\n{self.shown}")

    def type(self, line, then):
        os.write(self._fd, f"{line}\n".encode())
        self.expect(then)

    def status(self):
        with open(self._fd, "rb") as rest, pytest.raises(OSError):
            while rest.read1():
                pass
        return self.process.wait(PATIENCE)


@pytest.mark.slow
def test_debugger_works_while_the_others_wait_and_no_timeout_fires(local):
    flow = gang_flow(local, BODY, join=JOIN, above=["@timeout(seconds=15)"], hang_timeout=5, max_restarts=1)
    terminal = Terminal(local, flow, {"METAFLOW_MULTINODE_HANG_WARNING": "5"})
    terminal.expect("(Pdb, rank 1) ")
    terminal.type("p secret + 1000", then="1041")
    time.sleep(16)  # A person thinks, for longer than both limits.
    terminal.type("secret = 7; pass", then="(Pdb, rank 1) ")
    terminal.type("continue", then="RESULT")
    terminal.expect("Done!")
    assert terminal.status() == 0 and "hang" not in terminal.shown
    assert "[[40, 0], [7, 0]]" in terminal.shown


@pytest.mark.slow
def test_quitting_the_debugger_uses_no_restart(local):
    terminal = Terminal(local, gang_flow(local, BODY, max_restarts=1), {})
    terminal.expect("(Pdb, rank 1) ")
    terminal.type("quit", then="the debugger was quit")
    assert terminal.status() != 0 and "Restarting" not in terminal.shown


@pytest.mark.slow
def test_without_a_terminal_it_is_passed_over_with_a_warning(local):
    run = local.run(gang_flow(local, BODY, join=JOIN), "run")
    assert (
        run.result == [[40, 0], [41, 0]] and "flow.py" in run.wait_for(r"Warning: breakpoint\(\) at (.*)")[0]
    )
