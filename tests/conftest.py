import os
import signal
from collections import Counter

import metadata_service
import pytest
from harness import QUICK, Workspace, local_environment
from schedulers.kubernetes.cluster import any_cluster, namespace

# In the order in which they start. Those that mostly wait take turns with those that keep a core busy.
LONGEST = [
    *("kubernetes_cluster", "slurm_cluster", "trainers", "dependencies", "clusters", "tutorial"),
    *("sfn_shapes", "torch", "terraform_apply", "sfn_endings", "commands", "tensorflow", "batch_endings"),
    *("sfn_spares", "trainer_sizes", "terraform_options", "sfn_metadata", "trackers", "checkpoint_flow"),
    *("terraform_flows", "batch_joining", "batch_spares", "sfn_execution", "sfn_retries", "hangs"),
]


def _checked(workspace):
    yield workspace
    assert workspace.survivors() == []


@pytest.fixture
def local(tmp_path):
    """Flows run on this machine. No process may outlive the test."""
    yield from _checked(Workspace(tmp_path / "flows", local_environment(tmp_path)))


@pytest.fixture(scope="module")
def shared_local(tmp_path_factory):
    """The same, for one run that several tests look at."""
    folder = tmp_path_factory.mktemp("shared")
    yield from _checked(Workspace(folder / "flows", local_environment(folder)))


@pytest.fixture(scope="session")
def session_sandbox():
    from metaflow_multinode_sandbox import Sandbox

    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def aws(session_sandbox):
    """The sandbox, with no job, call or fault from an earlier test."""
    session_sandbox.reset()
    yield session_sandbox
    session_sandbox.reset()


@pytest.fixture
def cloud(aws, tmp_path):
    """Flows run against the sandbox, with local metadata."""
    yield from _checked(Workspace(tmp_path / "flows", aws.environ()))


@pytest.fixture(scope="session")
def service_environ(session_sandbox):
    """The sandbox's environment, with Metaflow's own metadata service if installed, else the stand-in."""
    environ = session_sandbox.environ(metadata="service")
    if not metadata_service.IS_INSTALLED:
        yield environ
        return
    with metadata_service.running() as url:
        yield environ | {"METAFLOW_SERVICE_URL": url, "METAFLOW_SERVICE_INTERNAL_URL": url}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with any_cluster(tmp_path_factory.mktemp("cluster")) as found:
        yield found


@pytest.fixture
def kubernetes(cluster, tmp_path):
    """Flows run against a real cluster, in a namespace of their own."""
    with namespace(cluster, tmp_path) as workspace:
        yield workspace


def pytest_configure():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, no flow would notice a closed terminal.
    if str(QUICK) in os.environ.get("PYTHONPATH", ""):
        return  # A worker of xdist inherits it.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(QUICK)]))


def pytest_collection_modifyitems(items):
    """Whatever takes long starts early, so that all workers end together."""
    flows = Counter(item.path for item in items if item.get_closest_marker("slow"))
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: (places.get(item.path.name, len(places)), -flows[item.path]))


def pytest_report_header():
    stand_in = f"the sandbox's stand-in ({metadata_service.VARIABLE} names Metaflow's own)"
    return f"metadata service: {metadata_service.HOME if metadata_service.IS_INSTALLED else stand_in}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("network namespaces need root")
