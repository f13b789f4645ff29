"""The option `files`: what travels, what is refused or pointed out, and where a node finds it."""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
import textwrap
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace

import pytest
from gang_flow import gang_flow
from schedulers.step_functions import deployed

from metaflow_extensions.multinode import internals
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.options import parse_options
from metaflow_extensions.multinode.plugins.files import Cargo
from metaflow_extensions.multinode.plugins.files.selection import MAX_MIB, Selection
from metaflow_extensions.multinode.schedulers import file_tree
from metaflow_multinode_sandbox import account

TRACKED = {
    ".gitignore": "*.key\ndata/\n",
    "configs/a b.yaml": "a",
    "configs/deep/[c].yaml": "c",
    "flows/beside.txt": "beside",
    "scripts/train.py": "",
    "src/pkg/__init__.py": "",
    "src/pkg/run.py": "",
}
IGNORED = {"configs/private.key": "", "data/rows.csv": ""}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))
    return root


def track(root):
    for arguments in (["init", "--quiet"], ["add", "--all"]):
        subprocess.run(["git", *arguments], cwd=root, check=True)
    return root


@pytest.fixture
def repository(tmp_path):
    return track(write(tmp_path / "repository", TRACKED | IGNORED))


def selected(root, entries):
    return sorted(str(path.relative_to(root)) for path in Selection(entries, root / "flows").files)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([], []),
        ([".."], sorted(TRACKED)),
        (["../configs/"], ["configs/a b.yaml", "configs/deep/[c].yaml"]),
        (["../configs/**/*.yaml", "../configs/a b.yaml"], ["configs/a b.yaml", "configs/deep/[c].yaml"]),
        (["../configs/deep/[c].yaml", "./beside.txt"], ["configs/deep/[c].yaml", "flows/beside.txt"]),
        (["../s*"], ["scripts/train.py", "src/pkg/__init__.py", "src/pkg/run.py"]),
        (["../data/**", "../configs/private.key"], sorted(IGNORED)),
    ],
)
def test_only_what_is_named_travels(repository, entries, expected):
    assert selected(repository, entries) == expected


def test_checkout_is_taken_as_it_is_on_disk_and_elsewhere_what_is_not_hidden(repository):
    (repository / "scripts/train.py").unlink()
    write(repository.parent, {"flows/notes.txt": "", "flows/.env": "", ".aws/credentials": ""})
    inside = [f"repository/{name}" for name in sorted(TRACKED) if name != "scripts/train.py"]
    assert selected(repository.parent, [".."]) == ["flows/notes.txt", *inside]


@pytest.mark.parametrize("is_checkout", [True, False])
def test_link_in_a_folder_brings_nothing_new(tmp_path, is_checkout):
    root = write(tmp_path / "project", {"flows/a.txt": "", "common/b.txt": "", "../private/key": ""})
    links = {"inside": "../common", "folder": "../../private", "file": "../../private/key", "loop": "loop"}
    for name, target in links.items():
        (root / "flows" / name).symlink_to(target)
    if is_checkout:
        track(root)
    assert selected(root, [".."]) == ["common/b.txt", "flows/a.txt", "flows/inside/b.txt"]
    assert selected(root, ["folder", "file"]) == ["flows/file", "flows/folder/key"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("confgis", "files='confgis' matches no file"),
        ("../configs/*.json", "matches no file"),
        ("../data", r"git tracks nothing.* write '\.\./data/\*\*'"),
        ("*.bin", f"more than {MAX_MIB} MiB, with weights.bin.*gang.download"),
    ],
)
def test_entry_that_cannot_be_meant_is_refused(repository, entry, message):
    os.truncate(write(repository, {"flows/weights.bin": ""}) / "flows/weights.bin", MAX_MIB << 20)
    with pytest.raises(GangError, match=message):
        selected(repository, [entry])


def test_checkout_that_git_cannot_list_sends_nothing(repository, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(GangError, match="git cannot list"):
        selected(repository, [".."])


@pytest.fixture
def review(repository, monkeypatch):
    """Of flows/flow.py, run from the repository's top."""
    monkeypatch.chdir(repository)
    monkeypatch.setattr(sys, "argv", ["flows/flow.py"])
    monkeypatch.setattr(internals.aws, "command_state", lambda: SimpleNamespace(package_suffixes=[".sql"]))

    def review(source, files=None, is_for_cluster=True):
        write(repository, {"flows/flow.py": source})
        return Cargo([parse_options({"files": files})]).review(is_for_cluster)

    return review


@pytest.mark.parametrize(
    ("source", "cure"),
    [
        ("gang.run_script('scripts/train.py', x)", "../scripts/train.py"),
        ("gang.run_script('../scripts/train.py')", "../scripts/train.py"),
        ("gang.run_script('-m', 'src.pkg.run')", "../src"),
        ("gang.run_script('accelerate', 'launch', '--cpu', 'scripts/train.py')", "../scripts/train.py"),
        ("def step():\n    from helper import go", "../scripts/train.py"),
    ],
)
def test_script_that_would_stay_behind_is_refused_with_a_cure_that_works(repository, review, source, cure):
    write(repository, {"flows/helper.py": "go = lambda gang: gang.run_script('scripts/train.py')"})
    with pytest.raises(GangError, match="which the flow runs") as refusal:
        review(source, "beside.txt")
    assert f"files={['beside.txt', cure]}" in str(refusal.value)
    assert review(source, cure) == []
    (note,) = review(source, is_for_cluster=False)
    assert note.startswith("On a cluster") and f"files={cure!r}" in note


def test_absolute_script_is_refused_unless_the_nodes_are_said_to_have_it(repository, review):
    script = str(repository / "scripts/train.py")
    with pytest.raises(GangError, match="by a relative path"):
        review(f"gang.run_script({script!r})", "../scripts")
    assert review(f"gang.run_script(Path({script!r})); gang.run_script('/opt/only/in/the/image.py')") == []


@pytest.mark.parametrize(
    ("source", "cure"),
    [
        ("open('configs/a b.yaml')", "../configs/a b.yaml"),
        ("Path(__file__).with_name('beside.txt')", "beside.txt"),
        ("os.system(f'wc {flags} --files0-from=flows/beside.txt')", "beside.txt"),
        ("open(f'configs/{name}.yaml')", "../configs"),
        ("sys.path.insert(0, 'src')", "../src"),
        ("glob('data/*.csv')", "../data/**"),
        ("gang.run_script('reader.py')", "beside.txt"),
    ],
)
def test_file_that_the_flow_names_is_pointed_out_with_a_cure_that_works(repository, review, source, cure):
    write(repository, {"flows/reader.py": "open('beside.txt')"})
    (warning,) = review(source)
    assert warning.endswith(f"write @multinode(files={cure!r}).")
    assert review(source, cure) == []


@pytest.mark.parametrize(
    "source",
    ["import os, mine.nets", "def step():\n    from mine import x", "gang.run_script('-m', 'mine.run')"],
)
def test_editable_package_that_would_stay_behind_is_pointed_out(repository, review, monkeypatch, source):
    origin = json.dumps({"url": repository.as_uri(), "dir_info": {"editable": True}})
    site = {"p-1.dist-info/METADATA": "Name: p", "p-1.dist-info/direct_url.json": origin, "library.py": ""}
    track(write(repository, {"lib/mine/__init__.py": ""}))
    for folder in (write(repository / "data/site-packages", site), repository / "lib"):
        monkeypatch.syspath_prepend(folder)
    (warning,) = review(f"import library, absent\n{source}")
    assert "will not get mine," in warning and warning.endswith("files='../lib/mine').")
    assert "Any copy of mine that they have is used instead" in warning
    assert review(source, "../lib/mine") == []


def test_what_travels_anyway_or_is_no_path_draws_no_warning(repository, review):
    write(repository, {"flows/query.sql": "", "flows/own.py": "", "flows/lib/util.py": ""})
    source = """
        '''Reads beside.txt.'''
        Config("settings", default="configs/a b.yaml"), IncludeFile("rows", default="data/rows.csv")
        gang.run_script("own.py", "query.sql", "lib", ".", "..", "/etc/hosts", "", "\\0", "no data here")
        print("x" * 2, "https://example.com/a?b=c")
    """
    assert review(source) == []


def test_what_a_named_folder_leaves_out_is_pointed_out(repository, review):
    (repository / "configs/outside").symlink_to(repository / "data")
    write(track(repository), {"configs/new.yaml": ""})
    link, untracked = review("", "..")
    assert "files=['..', '../configs/outside']" in link
    assert "get ../configs/new.yaml, which git does not track" in untracked


@pytest.mark.parametrize("start", ["flows", ".", "flows/empty", "../elsewhere"])
@pytest.mark.parametrize("entry", ["beside.txt", ".."])
def test_relative_paths_mean_on_a_node_what_they_meant_here(repository, tmp_path, monkeypatch, start, entry):
    flows, start = repository / "flows", Path(os.path.normpath(repository / start))
    files, package = Selection([entry], flows).files, write(tmp_path / "package", {"flow.py": "flow"})
    for name, source in file_tree.members(files, {"flow.py"}, flows, start).items():
        write(package, {name: source.decode() if isinstance(source, bytes) else source.read_text()})
    (package / ".metaflow").mkdir()
    monkeypatch.chdir(package)
    monkeypatch.setenv("PWD", str(package))
    flow_directory = file_tree.enter()
    assert (flow_directory / "flow.py").read_text() == "flow" and os.path.isdir(".metaflow")
    assert Path.cwd().is_relative_to(package) and os.environ["PWD"] == os.getcwd()
    for path in files:
        assert Path(os.path.relpath(path, start)).read_text() == path.read_text()
        assert (flow_directory / os.path.relpath(path, flows)).read_text() == path.read_text()


def test_what_is_imported_here_from_the_files_is_imported_there_and_nothing_else(tmp_path, monkeypatch):
    own = [
        "src/mine/__init__.py",
        "src/mine/__main__.py",
        "src/lone.py",
        "src/space/a/__init__.py",
        "flat/__init__.py",
    ]
    root = write(
        tmp_path / "repository",
        dict.fromkeys([*own, "json/__init__.py", "flows/beside.py"], "print(__file__)"),
    )
    installed = {
        "my_project-1.2.dist-info/METADATA": "Name: my-project\nVersion: 1.2",
        "my_project-1.2.dist-info/direct_url.json": json.dumps(
            {"url": root.as_uri(), "dir_info": {"editable": True}}
        ),
    }
    for folder in (write(tmp_path / "site", installed), root / "src", root / "flows"):
        monkeypatch.syspath_prepend(folder)
    # As setuptools installs a package that lies at the top.
    hook = SimpleNamespace(
        find_spec=lambda name, *_: PathFinder.find_spec(name, [str(root)]) if name == "flat" else None
    )
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, hook])
    monkeypatch.chdir(root)
    monkeypatch.setattr(sys, "argv", ["flows/flow.py"])
    monkeypatch.setattr(internals, "uv_files", list)
    monkeypatch.setattr(internals, "add_to_code_package", lambda more: members.update(more(set())))
    members = {}
    Cargo([parse_options({"files": ".."})]).pack()
    texts = {
        name: (each if isinstance(each, bytes) else each.read_bytes()).decode()
        for name, each in members.items()
    }
    package = write(tmp_path / "package", texts)
    image = write(tmp_path / "image", {"mine/__init__.py": "stale", "space/b.py": ""})
    code = """if True:
        import importlib.metadata, importlib.resources, json, runpy
        runpy.run_module("mine")
        assert runpy.run_module("lone", run_name="__main__")["__spec__"].name == "lone"
        import space.a, space.b, flat
        assert importlib.resources.files("mine").joinpath("__main__.py").is_file()
        assert importlib.metadata.version("my-project") == "1.2"
    """
    env = {"PYTHONPATH": f"{package / internals.IMPORTED_FOLDER}:{image}"}
    printed = subprocess.check_output(
        [sys.executable, "-S", "-c", code], cwd=image.parent, env=env, text=True
    )
    assert printed.split() == [str(package / file_tree.TREE / name) for name in own]


SCRIPT = """
    import json, os, pathlib
    top = pathlib.Path(__file__).resolve().parents[1]
    seen = [open("configs/a b.yaml").read(), (top / "flows/beside.txt").read_text()]
    print("SCRIPT", json.dumps([*seen, os.path.exists(".gitignore"), os.path.exists("configs/private.key")]))
"""
SEEN = ["a", "beside", True, False]


def project(workspace, **options):
    """A repository with its flow in flows/."""
    root = write(workspace.folder, TRACKED | IGNORED | {"scripts/train.py": SCRIPT})
    body = "os.system('true')\ngang.run_script('scripts/train.py')"
    (root / gang_flow(workspace, body, start="print('BODY')", **options)).rename(root / "flows/flow.py")
    write(root, {".gitignore": TRACKED[".gitignore"] + ".metaflow\n"})
    track(root)
    return "flows/flow.py"


@pytest.mark.slow
def test_flow_that_starts_a_process_uploads_nothing_beside_its_code(local):
    private = ["kaggle.json", "config.yaml", "env.sh", "accessKeys.csv", "data/patients.csv"]
    write(local.folder, dict.fromkeys(private, "private") | {"train.py": "", "small.yaml": ""})
    flow = gang_flow(local, "os.system('nvidia-smi')\ngang.run_script('train.py')", files="small.yaml")
    local.run(flow, "package", "save", "code.tar")
    with tarfile.open(local.folder / "code.tar") as package:
        own = [name for name in package.getnames() if not name.startswith(".mf_")]
    assert sorted(own) == ["flow.py", "small.yaml", "train.py"]


@pytest.mark.slow
def test_repository_runs_on_batch_as_it_does_here_once_files_names_it(cloud, aws):
    flow = project(cloud, above=["@card(type='multinode')", "@metaflow.batch"], join="report(len([*inputs]))")
    for command in (["run"], ["multinode", "plan"], ["multinode", "doctor"]):
        refusal = cloud.spawn(flow, *command).finish(ok=False).output
        assert (
            "files='../scripts/train.py'" in refusal and "BODY" not in refusal and "Traceback" not in refusal
        )
    assert aws.jobs() == []

    run = cloud.spawn(flow, "run", "--with", "multinode:files=..").finish()
    assert run.reports("SCRIPT") == [SEEN] * 2 and run.result == 2
    assert re.findall(r"will not get (\S+),", run.output) == ["configs/private.key"]
    url = cloud.ask("""
        tasks = list(Flow("GangFlow").latest_run["train"])
        assert len(tasks) == 2 and all(cards.get_cards(task) for task in tasks)
        answer = tasks[0].code.path
    """)
    stored = aws.client("s3").get_object(Bucket=account.BUCKET, Key=url.split("/", 3)[3])["Body"].read()
    with tarfile.open(fileobj=io.BytesIO(stored)) as package:
        assert [name for name in package.getnames() if name.endswith((".key", ".csv"))] == []


@pytest.mark.slow
def test_deployed_gang_gets_its_files_and_no_variable_is_in_the_datastore(cloud, aws):
    variables = {"BULK": "x" * 3500, "KEY": "k3y"}  # The launcher's environment has no room for the first.
    top = "if 'BULK' in os.environ: report([os.environ['BULK'], os.environ['KEY']], 'GOT')"
    flow = project(cloud, nodes=1, above=[f"@environment(vars={variables})"], top=top)
    assert (
        "files='../scripts/train.py'" in cloud.spawn(flow, "step-functions", "create").finish(ok=False).output
    )
    cloud.spawn(flow, "--with", "multinode:files=..", "step-functions", "create").finish()
    deployed.wait(aws, cloud.spawn(flow, "step-functions", "trigger").finish().run_id)
    (launcher,) = aws.jobs(deployed.LAUNCHER)
    assert f"SCRIPT {json.dumps(SEEN)}" in launcher.nodes[0].output
    assert f"GOT {json.dumps([*variables.values()])}" in launcher.nodes[0].output
    given = {each["name"]: each["value"] for each in launcher.request["containerOverrides"]["environment"]}
    assert variables["BULK"] in {*launcher.request["parameters"].values()} - {*given.values()}
    assert variables["KEY"] in given.values()
    key = given["METAFLOW_MULTINODE_ORDER"].split("/", 3)[3]
    stored = aws.client("s3").get_object(Bucket=account.BUCKET, Key=key)["Body"].read().decode()
    assert [value for value in variables.values() if value in stored] == []
