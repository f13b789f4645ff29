"""Metaflow's configuration and command line."""

import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import metaflow
from metaflow._vendor import click as click
from metaflow.metaflow_config_funcs import from_conf

METAFLOW_DIRECTORY = os.path.dirname(metaflow.__file__) + os.sep
OLDEST_TESTED, NEWEST_TESTED = "2.19.0", "2.19.41"


def configured(name: str, default: Any) -> Any:
    return from_conf(name, default)


def configuration_for_containers() -> dict[str, str]:
    from metaflow.metaflow_config_funcs import config_values

    return {k: v for k, v in config_values() if k.startswith(("METAFLOW_CONDA_", "METAFLOW_DEBUG_"))}


def whole_configuration() -> dict[str, str]:
    """The profile's settings and those of the environment, as variables."""
    from metaflow.metaflow_config_funcs import init_config, init_local_config

    found = init_config() | init_local_config() | dict(os.environ)
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in found.items()
        if name.startswith("METAFLOW_") and value is not None
    }


def command_line() -> list[str]:
    """The flow's command and what follows it, such as ["step-functions", "create"]."""
    context = click.get_current_context(silent=True)
    return list(getattr(context.find_root(), "saved_args", ())) if context else []


def command_state() -> Any:
    """The flow, graph, datastore, metadata provider and environment of the running command."""
    return click.get_current_context().obj


def planted_in_main() -> dict[str, Any]:
    """On import, Metaflow puts its named tuples into `__main__`, where pickle then looks for them."""
    members = vars(sys.modules["__main__"]).items()
    return {name: value for name, value in members if isinstance(value, type) and issubclass(value, tuple)}


def lint_first(check: Callable[[Any], None]) -> None:
    """Add a check of the graph ahead of Metaflow's own."""
    from metaflow.lint import linter

    if check not in linter._checks:
        linter.ensure_fundamentals(linter.check(check))
        linter._checks.insert(0, linter._checks.pop())


def refuse_under_spin(decorator_name: str) -> None:
    """As Metaflow does for @parallel. It would otherwise run the body as if the decorator were not there."""
    from metaflow.metaflow_config import SPIN_DISALLOWED_DECORATORS

    if decorator_name not in SPIN_DISALLOWED_DECORATORS:
        SPIN_DISALLOWED_DECORATORS.append(decorator_name)


def user_defined(decorator: Any) -> set[str]:
    """Only the process that parsed `--with` knows: it hands defaults on as if the user had set them."""
    return set(decorator._user_defined_attributes)


def replace_task_command(cli_args: Any, build: Callable[[list[str], dict[str, Any]], list[str]]) -> None:
    """Call `build(entrypoint, top_level_options)` for the task's command, after every decorator's turn."""
    cli_args.get_args = lambda: build(list(cli_args.entrypoint), dict(cli_args.top_level_options))


def before_internal_error(explain: Callable[[], None]) -> None:
    """The runtime calls it an internal error when a task forbids its retry. `explain` may raise instead."""
    from metaflow.exception import MetaflowInternalError
    from metaflow.runtime import NativeRuntime

    execute = NativeRuntime.execute

    def execute_and_explain(runtime: Any) -> None:
        try:
            execute(runtime)
        except MetaflowInternalError:
            explain()
            raise

    NativeRuntime.execute = execute_and_explain


def render_options(options: Mapping[str, Any]) -> list[str]:
    """Options as arguments, unquoted, in the way that the runtime passes them to a task."""
    from metaflow.runtime import CLIArgs

    blank = CLIArgs.__new__(CLIArgs)
    blank.entrypoint = blank.commands = blank.command_args = []
    blank.top_level_options, blank.command_options = options, {}
    return [str(argument) for argument in blank.get_args()]


def top_level_options(state: Any, step: Any) -> dict[str, Any]:
    """The options that a step's task needs in a deployed flow."""
    from metaflow.decorators import flow_decorators
    from metaflow.user_configs.config_options import ConfigInput

    decorators = [*step.decorators, *step.wrappers, *step.config_decorators]
    options = {
        "quiet": True,
        "no-pylint": True,
        "metadata": state.metadata.TYPE,
        "environment": state.environment.TYPE,
        "datastore": state.flow_datastore.TYPE,
        "datastore-root": state.flow_datastore.datastore_root,
        "event-logger": state.event_logger.TYPE,
        "monitor": state.monitor.TYPE,
        "with": [d.make_decorator_spec() for d in decorators if not (d.statically_defined or d.inserted_by)],
        "config-value": [
            (parameter.name, ConfigInput.make_key_name(parameter.name))
            for _, parameter in state.flow._get_parameters()
            if parameter.IS_CONFIG_PARAMETER
        ],
    }
    for decorator in flow_decorators(state.flow):
        options.update(decorator.get_top_level_options())
    return options


def version_warning() -> str | None:
    """None for a version of Metaflow that this package was tested with."""
    version = metaflow.__version__
    oldest, found, newest = (
        [*map(int, re.findall(r"\d+", v)[:3])] for v in (OLDEST_TESTED, version, NEWEST_TESTED)
    )
    if oldest <= found <= newest:
        return None
    return (
        f"@multinode is tested with Metaflow {OLDEST_TESTED} to {NEWEST_TESTED}, and this is {version}. It "
        "relies on private parts of Metaflow, which may differ. If a gang misbehaves, upgrade "
        f"metaflow-multinode or install metaflow=={NEWEST_TESTED}."
    )


def warn(text: str) -> None:
    command_state().echo_always(f"Warning: {text}", err=True)
