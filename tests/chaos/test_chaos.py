import pytest
from chaos.chaos import plan, play


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 9])  # The last takes its checkpoint from memory.
def test_no_hang_no_orphan_no_wrong_culprit_and_no_false_success(seed, tmp_path):
    wrong, _, output = play(plan(seed), tmp_path)
    assert wrong == [], f"{plan(seed)}\n{output}"
