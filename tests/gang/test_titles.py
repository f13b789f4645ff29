"""What `ps` shows."""

import sys

import pytest
from gang_flow import gang_flow

BODY = """
    report(os.path.basename(sys.argv[0]))
    wait_for_file("seen")
"""
SERVED = """
    import threading
    from metaflow_extensions.multinode.api import Framework

    def serve(arguments, files):
        open("serving", "w").close()
        threading.Event().wait()

    class Served(Framework):
        main_service = "served:serve"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process rewrite its command line")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_each_process_shows_its_role_and_keeps_its_environment(local, method):
    local.write("served.py", SERVED)
    body = '    wait_for_file("serving")' + BODY
    flow = gang_flow(local, body, framework="served:Served")
    run = local.start(flow, "run", env={"METAFLOW_MULTINODE_START_METHOD": method})
    run.wait_for("RESULT", 2)
    # They are found by their environment.
    titles = [" ".join(process.cmdline()).strip() for process in local.processes()]
    local.write("seen", "")
    assert run.finish().reports() == ["flow.py"] * 2
    roles = ["fork server", "launcher", "node 0", "node 1", "rank 0", "rank 1", "store"]
    assert sorted(t for t in titles if t.startswith("multinode")) == [f"multinode {r}" for r in roles]
