import shutil
import subprocess
from dataclasses import dataclass

import pytest
from frameworks.support import QUIET
from harness import Workspace

from metaflow_multinode_sandbox import Sandbox


@dataclass
class Place:
    workspace: Workspace
    aws: Sandbox | None = None

    def start(self, flow, *arguments, image=None):
        """In the sandbox only the gang gets @batch, which spares a container for each other step."""
        path = self.workspace.folder / self.workspace.add(flow)
        if self.aws:
            source = path.read_text().replace("from metaflow import ", "from metaflow import batch, ", 1)
            path.write_text(source.replace("    @multinode", f"    @batch(image={image!r})\n    @multinode"))
        return self.workspace.start(path.name, "run", *arguments)

    def run(self, flow, *arguments, image=None, ok=True):
        run = self.start(flow, *arguments, image=image).finish(ok)
        assert not self.aws or self.aws.jobs(multinode=True)
        return run


@pytest.fixture
def local(local):
    local.env |= QUIET
    return local


@pytest.fixture(scope="session")
def separate_hosts():
    """A sandbox whose containers have addresses of their own, where this user may give them any."""
    has_tools = all(map(shutil.which, ["ip", "unshare"]))
    may_isolate = has_tools and not subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode
    with Sandbox(network_namespaces=may_isolate) as sandbox:
        yield sandbox


@pytest.fixture
def on_batch(separate_hosts, tmp_path):
    workspace = Workspace(tmp_path / "flows", separate_hosts.environ() | QUIET)
    yield Place(workspace, separate_hosts)
    separate_hosts.reset()
    assert workspace.survivors() == []


@pytest.fixture
def here(local):
    return Place(local)
