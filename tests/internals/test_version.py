"""The warning about a version of Metaflow that the contracts were not checked against."""

import metaflow
import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode import internals

SECOND_GANG = """
        self.next(self.between)

    @step
    def between(self):
        self.items = [0]
        self.next(self.again, foreach="items")

    @multinode(framework="none")
    @step
    def again(self):
        self.next(self.last_join)

    @step
    def last_join(self, inputs):
        self.next(self.end)
"""


@pytest.mark.parametrize("version", ["2.19.0", "2.19.9", "2.19.41", "2.19.41.post2+git1a2b"])
def test_tested_version_draws_no_warning(monkeypatch, version):
    monkeypatch.setattr(metaflow, "__version__", version)
    assert internals.version_warning() is None


@pytest.mark.parametrize("version", ["2.18.13", "2.19.100", "2.20.0rc1", "3.0"])
def test_untested_version_is_named(monkeypatch, version):
    monkeypatch.setattr(metaflow, "__version__", version)
    assert f"this is {version}." in internals.version_warning()


@pytest.mark.slow
def test_run_warns_once_whatever_its_processes_and_gang_steps(local):
    flow = local.folder / gang_flow(local, nodes=1, top="metaflow.__version__ = '2.99.0'")
    flow.write_text(flow.read_text().replace("        self.next(self.end)", SECOND_GANG))
    output = local.run(flow.name, "run").output
    assert output.count("Starting a gang") == 2
    assert output.count("this is 2.99.0") == 1
