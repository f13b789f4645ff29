import inspect
import re

import pytest
from harness import ROOT

import metaflow_multinode_sandbox
from metaflow_extensions.multinode import api

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_every_setting_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "metaflow_extensions").rglob("*.py"))
    names = set(re.findall(r'\b(?:setting|positive|_choice)\(\s*"([A-Z_]+)"', source))
    assert len(names) > 10
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in names if f"`{name}`" not in reference] == []


def public_docstrings(module):
    """Of what the module exports, and of the public methods and properties of its classes."""
    for name in module.__all__:
        exported = getattr(module, name)
        yield name, exported.__doc__
        if inspect.isclass(exported):
            for member, value in vars(exported).items():
                if not member.startswith("_") and hasattr(value, "__get__"):
                    # An override inherits its docstring.
                    yield f"{name}.{member}", inspect.getdoc(getattr(exported, member))


@pytest.mark.parametrize("module", [api, metaflow_multinode_sandbox], ids=["api", "sandbox"])
def test_every_public_name_has_a_docstring(module):
    docstrings = dict(public_docstrings(module))
    assert {"Gang.device", "Job.from_json"} & set(docstrings)
    # A dataclass without a docstring is given its signature as one.
    assert [name for name, text in docstrings.items() if not text or text.startswith(f"{name}(")] == []


def test_every_attribute_of_a_gang_is_in_its_docstring():
    attributes = re.findall(r"self\.([a-z]\w*)(?::[^=]*)? = ", inspect.getsource(api.Gang.__init__))
    assert "rank" in attributes
    assert [name for name in attributes if f" {name}: " not in api.Gang.__doc__] == []
