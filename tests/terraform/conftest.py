import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from terraform import harness


@pytest.fixture(scope="module", autouse=True)
def no_provider_is_left() -> Iterator[None]:
    yield
    harness.stop_providers()


@pytest.fixture(scope="session")
def moto_endpoint() -> Iterator[str]:
    harness.tools()
    command = [sys.executable, str(Path(__file__).with_name("serve_moto.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


@pytest.fixture(scope="module")
def unapplied(moto_endpoint: str, tmp_path_factory: pytest.TempPathFactory) -> harness.Stack:
    """The main configuration, initialised. Nothing may apply it."""
    return harness.prepare(moto_endpoint, tmp_path_factory.mktemp("unapplied"))
