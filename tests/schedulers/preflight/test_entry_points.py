"""A container's command under the entry points that images have."""

import signal
import sys

import pytest
from harness import Command

from metaflow_extensions.multinode.schedulers.containers import container_command

# The second is that of AWS's Deep Learning Containers.
pytestmark = pytest.mark.parametrize("entry_point", ['exec "$@"', 'eval "$@"'])


def start(local, entry_point, *setup):
    script = local.write("entry_point.sh", entry_point)
    local.write("node.py", "import os; print('RESULT', os.getpid())")
    return Command(
        ["bash", script, *container_command(setup, sys.executable, "node")], local.folder, local.env
    )


def test_python_becomes_the_first_process(local, entry_point):
    container = start(local, entry_point, "echo 'setting up'").finish()
    assert container.result == container.process.pid


def test_sigterm_during_the_set_up_is_handled(local, entry_point):
    """A real process 1 would ignore a signal that merely kills this one."""
    container = start(local, entry_point, "kill -TERM $$").finish(ok=False)
    assert container.process.returncode == 128 + signal.SIGTERM
