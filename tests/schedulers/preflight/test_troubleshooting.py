import ast
import re

from harness import ROOT


def test_every_message_on_the_page_is_one_that_the_code_prints():
    texts = "\n".join(
        node.value
        for path in (ROOT / "metaflow_extensions").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    messages = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    assert messages
    assert [message for message in messages if message not in texts] == []
