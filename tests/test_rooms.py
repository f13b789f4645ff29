"""The import rules of docs/architecture.md."""

import ast
import importlib.util
import re
import sys
import tarfile

import pytest
from gang_flow import gang_flow
from harness import ROOT

PACKAGE = "metaflow_extensions.multinode"
SOURCE = ROOT / "metaflow_extensions" / "multinode"
AWS = {"boto3", "botocore"}
TRAINERS = {"transformers", "lightning", "pytorch_lightning"}
BELOW_TASKS = {"gang", "frameworks", "training", "storage", "internals", "settings", "metaflow"}
MAY_USE = {
    "gang": set(),
    "internals": {"metaflow", "kubernetes", *AWS},
    "toplevel": {"metaflow"},
    "settings": {"gang", "internals"},
    "storage": {"gang", *AWS},
    "frameworks": {"gang", "torch", "ray", "dask", "distributed", "tensorflow", "jax"},
    "training": {"gang", "frameworks", "storage", "torch", "numpy", *TRAINERS},
    "tasks": {*BELOW_TASKS, "torch", "accelerate", "mlflow"},
    "schedulers": {*BELOW_TASKS, "tasks", "kubernetes", "urllib3", *AWS},
    "plugins": {*BELOW_TASKS, "tasks", "schedulers"},
}
PUBLIC_METAFLOW = {"", "cards", "decorators", "exception", "metaflow_config", "unbounded_foreach", "util"}
# The one place from which a card can take its base class, in whatever order extensions are imported.
PUBLIC_METAFLOW.add("plugins.cards.card_modules.card")


def imports(path):
    """A module that is named in a string, to start a process or to be loaded late, counts too."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ([f"{module}.{alias.name}" for alias in node.names] if module == PACKAGE else [module])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(rf"{PACKAGE}(?:\.[a-z_]+)+", node.value)


def files_of(room):
    return [*(SOURCE / room).rglob("*.py"), *SOURCE.glob(f"{room}.py")]


@pytest.mark.parametrize("room", MAY_USE)
def test_room_imports_only_what_it_may(room):
    allowed = MAY_USE[room] | {room} | sys.stdlib_module_names
    used = {
        (path.name, module.removeprefix(f"{PACKAGE}.").partition(".")[0])
        for path in files_of(room)
        for module in imports(path)
    }
    assert used
    assert {(name, module) for name, module in used if module not in allowed} == set()


def test_entry_point_in_a_string_counts_as_an_import():
    assert f"{PACKAGE}.tasks.node" in imports(SOURCE / "tasks" / "node_runner.py")


def test_every_module_named_in_a_string_exists():
    named = {
        module for path in SOURCE.rglob("*.py") for module in imports(path) if module.startswith(PACKAGE)
    }
    assert f"{PACKAGE}.frameworks.torch.torch_probe" in named
    assert [module for module in named if not importlib.util.find_spec(module)] == []


def test_only_internals_reaches_into_metaflow():
    reaching = {
        path
        for path in SOURCE.rglob("*.py")
        for module in imports(path)
        if module.partition(".")[0] == "metaflow" and module.partition(".")[2] not in PUBLIC_METAFLOW
    }
    assert reaching and reaching <= set(files_of("internals"))


def test_only_its_own_folders_know_the_terms_of_batch():
    terms = re.compile(r"AWS_BATCH|RUNNABLE|job(Id|Name|Queue|Definition)|statusReason|BatchApi|\"batch\"")
    knowing = {
        "/".join(path.relative_to(SOURCE).parts[:2])
        for path in set(SOURCE.rglob("*.py")) - {*files_of("internals"), *files_of("cmd")}
        if terms.search(path.read_text())
    }
    # The list of schedulers, and the flow's commands `plan` and `doctor`, which take `--with batch`.
    listing = {"schedulers/interface.py", "plugins/flow_commands.py"}
    # Kubernetes has an API group of that name.
    assert knowing - {"schedulers/kubernetes"} == {"schedulers/batch", "schedulers/step_functions", *listing}


def test_only_its_own_folder_knows_the_terms_of_kubernetes():
    terms = re.compile(
        r"JOB_COMPLETION|kubernetes\.io|kubectl|KubernetesApi|\bPod\b|\"kubernetes\"|\.kubernetes\b"
    )
    files = set(SOURCE.rglob("*.py")) - {*files_of("internals"), SOURCE / "schedulers" / "interface.py"}
    knowing = {path.parent for path in files if terms.search(path.read_text())}
    assert knowing == {SOURCE / "schedulers" / "kubernetes"}


@pytest.mark.core
def test_importing_metaflow_loads_almost_nothing_of_ours(local):
    loaded = local.ask("import sys; answer = list(sys.modules)")
    assert not {"torch", "boto3", "botocore", "moto"} & set(loaded)
    ours = {name.removeprefix(PACKAGE) for name in loaded if name.startswith(PACKAGE)}
    assert ".plugins.decorator" in ours
    assert {name.split(".")[1] for name in ours if name} <= {"plugins", "cmd", "toplevel"}


@pytest.mark.core
def test_code_package_has_the_product_and_not_the_sandbox(local):
    local.run(gang_flow(local), "package", "save", "code.tar")
    with tarfile.open(local.folder / "code.tar") as package:
        names = package.getnames()
    assert any(name.endswith("multinode/tasks/rank.py") for name in names)
    assert [name for name in names if "sandbox" in name and "multinode" in name] == []


def test_a_local_launcher_reaches_its_fork_server_without_importing_metaflow(local):
    imports = f"import sys, {PACKAGE}.schedulers.launcher, {PACKAGE}.schedulers.local"
    local.spawn("-c", f"{imports}; assert 'metaflow' not in sys.modules").finish()
