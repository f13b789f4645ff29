import math

import pytest
from plugins.test_files import write

from metaflow_extensions.multinode.tasks.leftovers import notice


@pytest.mark.parametrize(
    ("names", "since", "listed"),
    [
        (["out/model.pt", "log.txt"], 0, "'log.txt', 'out/model.pt' to"),
        ("abcde", 0, "'a', 'b', 'c', 'd', 'e' to"),
        ("abcdef", 0, "'a', 'b', 'c', 'd', 'e' and more to"),
        ([".netrc", "a/.cache/b", "__pycache__/c.pyc", "metaflow.s3.x/d"], 0, None),
        (["flow.py"], math.inf, None),
    ],
)
def test_only_what_the_step_wrote_is_named(tmp_path, names, since, listed):
    said = notice(write(tmp_path, dict.fromkeys(names, "")), since)
    assert f"the step wrote {listed}" in said if listed else said is None
