"""Options and settings as people give them."""

import ast
import inspect
import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import numpy
import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode import api, settings
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.options import OPTION_NAMES, parse_options

P3, P4 = "p3.2xlarge", "p4d.24xlarge"


@pytest.mark.parametrize(
    ("name", "clean", "variants"),
    [
        ("procs_per_node", 2, [numpy.int64(2), "2", " 2\n", 2.0, "2.0", "+2", "\xa02"]),
        ("procs_per_node", None, ["", " "]),
        ("max_restarts", 0, ["0", numpy.uint8(0)]),
        ("pin_cores", False, ["false", "False", " NO ", "off", 0, "0", numpy.False_]),
        ("pin_cores", True, ["true", "Yes", "ON", 1, numpy.True_]),
        ("hang_timeout", 600, ["600", "10m", "10 Min", "600s", "9m 60s", "6e2", timedelta(minutes=10)]),
        ("hang_timeout", None, ["", "none", "None", "off", "no"]),
        ("start_timeout", 5400, ["1h30m", "1.5 hours", numpy.float32(5400), "5_400"]),
        ("queue_timeout", 0.5, ["500ms", ".5"]),
        ("instance_type", P4, [" P4D.24XLARGE ", [P4.upper()], numpy.str_(P4)]),
        ("instance_type", [P4, P3], [f"{P4}, {P3}", (P4, f" {P3}"), numpy.array([P4, P3])]),
        ("files", "a b", [" a b ", Path("a b"), ["a b"], (Path("a b"),), {"a b"}]),
        ("files", None, ["", []]),
        ("framework", "none", ["None", " NONE "]),
        ("gpu_memory", 0.25, ["0.25", numpy.float32(0.25)]),
    ],
)
def test_option_as_typed_gives_what_a_clean_one_gives(name, clean, variants):
    expected = json.dumps(asdict(parse_options({name: clean})))
    assert [json.dumps(asdict(parse_options({name: each}))) for each in variants] == [expected] * len(
        variants
    )


@pytest.mark.parametrize(
    ("name", "text", "read", "expected"),
    [
        ("STOP_GRACE", "", lambda: settings.tuning().stop_grace, 1),
        ("HANG_WARNING", " 10m ", lambda: settings.tuning().hang_warning, 600),
        ("BACKEND", "", lambda: settings.tuning().backend, None),
        ("BACKEND", "GLOO ", lambda: settings.tuning().backend, "gloo"),
        ("CHECKPOINT_MEMORY", "2 GiB", lambda: settings.tuning().checkpoint_memory, 2048),
        ("CHECKPOINT_MEMORY", "0GB", lambda: settings.tuning().checkpoint_memory, 0),
        ("KEEP_CHECKPOINTS", "3.0", lambda: settings.tuning().keep_checkpoints, 3),
        ("REHEARSAL", "no", settings.is_rehearsal, False),
        ("REHEARSAL", "Off", settings.is_rehearsal, False),
        ("QUEUES", "", settings.queues, {}),
        ("QUEUES", '{" P4D.24xlarge": "Big "}', settings.queues, {P4: ["Big"]}),
        ("LAUNCHER_MEMORY", "4 GiB", settings.launcher_memory, 4096),
        ("LAUNCHER_QUEUE", " ", lambda: settings.setting("LAUNCHER_QUEUE", "usual"), "usual"),
    ],
)
def test_setting_as_typed(monkeypatch, name, text, read, expected):
    monkeypatch.setenv(f"METAFLOW_MULTINODE_{name}", text)
    assert read() == expected


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("KEEP_CHECKPOINTS", "0.5", settings.tuning),
        ("REHEARSAL", "perhaps", settings.is_rehearsal),
        ("QUEUES", "p4d=big", settings.queues),
        ("QUEUES", '["big"]', settings.queues),
        ("LAUNCHER_MEMORY", "4 lots", settings.launcher_memory),
    ],
)
def test_unclear_setting_is_named(monkeypatch, name, text, read):
    monkeypatch.setenv(f"METAFLOW_MULTINODE_{name}", text)
    with pytest.raises(GangError, match=f"METAFLOW_MULTINODE_{name} must be"):
        read()


@pytest.mark.core
@pytest.mark.slow
def test_with_wins_over_the_decorator_option_by_option(local):
    body = "report([gang.world_size, 'RANK' in os.environ])"
    flow = gang_flow(local, body, nodes=1, procs_per_node=3)
    given = ["--with", "multinode:procs_per_node=2,pin_cores=false,hang_timeout=10m"]
    for arguments in ["run", *given], [*given, "run"]:
        run = local.run(flow, *arguments)
        assert run.reports() == [[2, False]] * 2
        assert run.output.count("procs_per_node=2 from --with") == 1
    refused = local.run(flow, "run", "--with", "multinode:proc_per_node=2", ok=False)
    assert "Did you mean 'procs_per_node'?" in refused.output


def test_editors_and_help_know_every_option():
    (typed,) = (
        node.args.kwonlyargs
        for node in ast.parse(inspect.getsource(api)).body
        if getattr(node, "name", "") == "multinode" and node.args.kwonlyargs
    )
    assert {argument.arg for argument in typed} == set(OPTION_NAMES)
    assert [name for name in OPTION_NAMES if f" {name}: " not in api.multinode.__doc__] == []
