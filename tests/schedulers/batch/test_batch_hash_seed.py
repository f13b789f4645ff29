import pytest

BODY = """
    report([os.environ["PYTHONHASHSEED"], list({f"word{i}" for i in range(50)})])
"""


@pytest.mark.parametrize(
    ("above", "seed"),
    [([], "0"), (["@environment(vars={'PYTHONHASHSEED': '7'})"], "7")],
    ids=["ours", "yours"],
)
@pytest.mark.slow
def test_sets_have_one_order_on_all_nodes(on_batch, above, seed):
    first, second = on_batch(BODY, above=above, env={"PYTHONHASHSEED": None}).finish().reports()
    assert first == second and first[0] == seed
