import secrets

import pytest
from storage.moto_s3 import BUCKET, connect


@pytest.fixture(scope="session")
def endpoint():
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        connect(url).create_bucket(Bucket=BUCKET)
        yield url
        server.stop()


@pytest.fixture
def prefix():
    return f"flow/{secrets.token_hex(4)}"
