"""Which files a dead process has torn, even if nothing looks until it is gone."""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from metaflow_extensions.multinode.gang.machine import open_files
from metaflow_extensions.multinode.gang.machine.witness import LOOKS_IN_DOUBT, Witness

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")

START = """
import ctypes, json, os, runpy, signal, sys
print(json.dumps(runpy.run_path(sys.argv[1])["hold_bookends"]()), flush=True)
input()
"""


def start(code, directory):
    command = [sys.executable, "-c", START + code, open_files.__file__]
    child = subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return child, json.loads(child.stdout.readline())


@pytest.mark.parametrize(
    "end", ["os.kill(os.getpid(), signal.SIGKILL)", "ctypes.string_at(0)", "os._exit(0)"]
)
def test_rank_tears_exactly_the_files_that_it_has_open(tmp_path, end):
    code = f"""
first = open("first", "w")
if not os.fork():
    os._exit(0)
os.wait()
open("whole", "w").close()
with open("replaced.part", "w"): pass
os.replace("replaced.part", "replaced")
last = open("last", "w")
open("closed at the last instant", "w").close()
{end}
"""
    child, bookends = start(code, tmp_path)
    with closing(Witness(tmp_path, {child.pid: bookends})) as witness:
        child.communicate("\n")
        (tmp_path / "of another rank").write_text("whole")
        witness.look(has_changed=True, is_well=False)
        assert witness.unfinished() == {"first", "last"}
        assert witness.unfinished(exited=[child.pid]) == set()


@pytest.mark.parametrize("is_well", [False, True])
def test_file_that_another_process_was_last_seen_writing_is_torn_if_the_gang_fails(tmp_path, is_well):
    child, _ = start("files = open('model', 'w'), open('log', 'a'); print(flush=True); input()", tmp_path)
    with closing(Witness(tmp_path, {})) as witness:
        print(file=child.stdin, flush=True)
        child.stdout.readline()
        witness.look(has_changed=True, is_well=True)
        child.kill()
        child.communicate()
        for _ in range(LOOKS_IN_DOUBT + 2):
            witness.look(has_changed=False, is_well=is_well)
        assert witness.unfinished() == (set() if is_well else {"model"})
