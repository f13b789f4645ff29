"""Runs flows/asking_flow.py, and Metaflow's own command."""

import json
from pathlib import Path

FLOW = Path(__file__).with_name("flows") / "asking_flow.py"


def start(workspace, *arguments, env=None, **options):
    variables = {"OPTIONS": json.dumps(options)} | (env or {})
    return workspace.start(FLOW, "--no-pylint", *arguments, env=variables)


def decorate(workspace, decorator):
    """Put one of Metaflow's decorators on the gang's step."""
    source = FLOW.read_text().replace("    @multinode(", f"    @metaflow.{decorator}\n    @multinode(")
    workspace.write(FLOW.name, source.replace("import json\n", "import json\nimport metaflow\n"))


def start_on_batch(workspace, batch="batch", env=None, **options):
    """Only the gang goes to Batch, since each container costs seconds."""
    decorate(workspace, batch)
    return start(workspace, "run", env=env, **options)


def metaflow(workspace, *arguments, env=None):
    return workspace.spawn("-m", "metaflow.cmd.main_cli", "multinode", *arguments, env=env)


def printed_json(command):
    """The JSON among a command's other output, which starts at a line's first column."""
    text = "\n" + command.output
    return json.JSONDecoder().raw_decode(text[max(text.rfind("\n[\n"), text.rfind('\n{"')) + 1 :])[0]
