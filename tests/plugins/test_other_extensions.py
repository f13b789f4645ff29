"""Another extension may be imported before or after this one. .ci/check-installations has real ones."""

import pytest

DECORATOR = """
    import metaflow.cards
    from metaflow.decorators import StepDecorator

    class Other(StepDecorator):
        name = "other"
"""


@pytest.mark.core
def test_metaflow_imports_beside_an_extension_that_uses_cards_as_it_loads(local):
    plugins = "site/metaflow_extensions/other/plugins"
    (local.folder / plugins).mkdir(parents=True)
    local.write(f"{plugins}/mfextinit_other.py", "STEP_DECORATORS_DESC = [('other', '.decorator.Other')]")
    local.write(f"{plugins}/decorator.py", DECORATOR)
    code = """
        from metaflow import multinode, other, plugins
        answer = [card.type for card in plugins.CARDS]
    """
    assert "multinode" in local.ask(code, env={"PYTHONPATH": str(local.folder / "site")})
