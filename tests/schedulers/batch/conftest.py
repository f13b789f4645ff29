import pytest
from gang_flow import gang_flow


@pytest.fixture
def on_batch(cloud):
    """Starts a flow whose gang runs on Batch and whose other steps run here, which is quicker."""

    def start(body="", *, batch="", above=(), env=None, arguments=(), **options):
        flow = gang_flow(cloud, body, above=[*above, f"@metaflow.batch({batch})"], **options)
        return cloud.start(flow, "--datastore", "s3", "run", *arguments, env=env)

    return start
