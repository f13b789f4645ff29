import pytest
from sandbox.jobs import Jobs

from metaflow_multinode_sandbox import Sandbox


@pytest.fixture
def jobs(aws: Sandbox) -> Jobs:
    return Jobs(aws)
