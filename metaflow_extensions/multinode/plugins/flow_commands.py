"""`python flow.py multinode ...`. Other commands import this module too, so it imports the rest late."""

import json
import sys
from typing import Any

from ..internals import click


# Metaflow's Runner and Deployer mirror every command as a function. They know no IntRange, and a parameter
# cannot be named "with".
def _at_least_one(context: Any, parameter: Any, given: int | None) -> int | None:
    if given is not None and given < 1:
        raise click.BadParameter("a gang has at least one node.")
    return given


def _only_batch(context: Any, parameter: Any, given: tuple[str, ...]) -> None:
    for spec in set(given) - {"batch"}:
        raise click.UsageError(f"Put it before the command: `--with {spec} multinode {context.info_name}`.")


# People type it out of habit, and it is what both commands assume.
with_batch = click.option(
    "--with", "decospecs", multiple=True, hidden=True, expose_value=False, callback=_only_batch
)


@click.group()
def cli() -> None:
    pass


@cli.group(help="Commands related to this flow's @multinode steps.")
def multinode() -> None:
    pass


@multinode.command(help="Show what each gang step would ask of AWS Batch. Submits nothing.")
@click.option(
    "--nodes", type=int, callback=_at_least_one, help="How many items the foreach will have. By default 2."
)
@click.option("--json", "as_json", is_flag=True, help="Print the job definitions and requests.")
@with_batch
def plan(nodes: int | None, as_json: bool) -> None:
    from ..schedulers.batch import plan

    steps = plan.plan_flow(nodes or plan.ASSUMED_NODES, lambda text: click.echo(f"Warning: {text}", err=True))
    click.echo(json.dumps(steps, indent=2) if as_json else plan.render(steps, is_assumed=nodes is None))


@multinode.command(help="Check that this AWS account can run this flow's gangs. Starts nothing.")
@click.option(
    "--nodes", type=int, callback=_at_least_one, help="The size of gang that limits and quotas must allow."
)
@with_batch
def doctor(nodes: int | None) -> None:
    from ..schedulers.batch.doctor import examination, findings

    sys.exit(findings.report(examination.examine_flow(nodes), click.echo))
