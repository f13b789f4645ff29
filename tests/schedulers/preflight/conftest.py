import os

import pytest
from metaflow.plugins.datatools.s3 import s3util
from schedulers.preflight.pools import Pools

from metaflow_extensions.multinode import internals


@pytest.fixture(scope="session")
def clients():
    return {}


@pytest.fixture
def inside(aws, monkeypatch, clients):
    """This process's own AWS calls go to the sandbox."""
    environ = aws.environ()
    for name in os.environ.keys() - environ.keys():
        monkeypatch.delenv(name)
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    # Metaflow has read the developer's own profile, which may name an S3 endpoint.
    monkeypatch.setattr(s3util, "DATATOOLS_CLIENT_PARAMS", {})

    # Making a client takes longer than all the calls of a test.
    def shared(make):
        def get(*arguments, **config):
            if (key := repr((arguments, config))) not in clients:
                clients[key] = make(*arguments, **config)
            return clients[key]

        return get

    monkeypatch.setattr(internals, "aws_client", shared(internals.aws_client))
    monkeypatch.setattr(internals, "s3_client", shared(internals.s3_client))
    return aws


@pytest.fixture(scope="session")
def pools(session_sandbox):
    return Pools(session_sandbox)
