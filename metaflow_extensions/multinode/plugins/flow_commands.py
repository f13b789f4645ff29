"""`python flow.py multinode ...`. Other commands import this module too, so it imports the rest late."""

import json
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, zip_longest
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


@multinode.command(help="Show what each gang step would ask of its scheduler. Submits nothing.")
@click.option(
    "--nodes", type=int, callback=_at_least_one, help="How many items the foreach will have. By default 2."
)
@click.option("--json", "as_json", is_flag=True, help="Print the requests as JSON.")
@with_batch
def plan(nodes: int | None, as_json: bool) -> None:
    from .. import settings
    from ..gang.metrics.ledger import describe_rate
    from ..schedulers.interface import previewed_on
    from ..schedulers.masking import masked
    from ..schedulers.steps import ASSUMED_NODES, blaming, gang_steps
    from .files import Cargo

    def warn(text: str) -> None:
        click.echo(f"Warning: {text}", err=True)

    entries, blocks, count, gangs = [], [], nodes or ASSUMED_NODES, gang_steps()
    with blaming(", ".join(step.__name__ for step, _ in gangs)):
        for warning in Cargo(options for _, options in gangs).review(is_for_cluster=True):
            warn(warning)
    for step, options in gangs:
        planner = pkgutil.resolve_name(previewed_on(step).planner)
        with blaming(step.__name__):
            choices = masked(planner.plan_step(step, options, count, warn), step)
        entry = {"step": step.__name__, "nodes": count, "procs_per_node": options.procs_per_node}
        entry |= {"spare_nodes": options.spare_nodes, "framework": options.framework, "choices": choices}
        for choice in choices:
            price = choice.setdefault("price", settings.price())
            choice["estimated_usd_per_hour"] = price and price * (count + options.spare_nodes)
        entries.append(entry)
        # A planner gives a block for each choice, or one for a step that has none.
        rates = [each["estimated_usd_per_hour"] for each in choices]
        rates = rates or [(settings.price() or 0) * (count + options.spare_nodes)]
        for block, rate in zip_longest(planner.render(entry), rates):
            blocks.append(f"{block}\n  Cost       {describe_rate(rate)}" if rate or choices else block)
    if nodes is None:
        blocks.append(f"{count} nodes are assumed, since only a run knows the foreach. See --nodes.")
    click.echo(json.dumps(entries, indent=2) if as_json else "\n\n".join(blocks))


@multinode.command(help="Check that the AWS account or cluster can run this flow's gangs. Starts nothing.")
@click.option(
    "--nodes", type=int, callback=_at_least_one, help="The size of gang that limits and quotas must allow."
)
@with_batch
def doctor(nodes: int | None) -> None:
    from ..schedulers import findings
    from ..schedulers.interface import previewed_on
    from ..schedulers.steps import gang_steps
    from .files import examine_files

    steps: dict[str, list[Any]] = {}
    for step, options in gang_steps():
        steps.setdefault(previewed_on(step).doctor, []).append((step, options))
    found = (each for name, own in steps.items() for each in pkgutil.resolve_name(name)(own, nodes))
    sys.exit(findings.report(chain(examine_files(each for _, each in gang_steps()), found), click.echo))


@contextmanager
def _datastore() -> Iterator[Any]:
    from .. import internals
    from ..gang.errors import GangError
    from ..schedulers.steps import MultinodeError

    try:
        yield internals.command_state().flow_datastore
    except GangError as error:
        raise MultinodeError(str(error)) from None


@multinode.command(help="Show how a run's gangs stand. By default those that run now, or the latest run's.")
@click.argument("run_id", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a list with an object for each gang.")
@click.option("--all", "past_too", is_flag=True, help="List past gangs too, newest first, one to a line.")
def status(run_id: str | None, as_json: bool, past_too: bool) -> None:
    from ..schedulers import inside

    with _datastore() as datastore:
        found = inside.statuses(inside.find_gangs(datastore, run_id, past_too))
    if as_json:
        click.echo(json.dumps(found, indent=2))
    elif not found:
        click.echo("No run of this flow has started a gang in this datastore.")
    else:
        click.echo(inside.render_table(found) if past_too else "\n\n".join(map(inside.render, found)))


@multinode.command(help="Copy a gang's folder to a directory, without its checkpoints: for TensorBoard, say.")
@click.argument("run_id")
@click.argument("directory")
@click.option("--follow", is_flag=True, help="Keep the copy up to date until the gang ends.")
@click.option("--folder", help="Its name. By default the gang's only folder, or else 'output'.")
@click.option("--all", "takes_all", is_flag=True, help="Copy checkpoints and large files too.")
def sync(run_id: str, directory: str, follow: bool, folder: str | None, takes_all: bool) -> None:
    from ..schedulers import syncing

    with _datastore() as datastore:
        for text in syncing.sync(datastore, run_id, directory, folder, follow, takes_all):
            click.echo(text)


@multinode.command(help="Print the Python stacks of all ranks of a run's gangs, which go on training.")
@click.argument("run_id")
def stacks(run_id: str) -> None:
    from ..schedulers import inside

    with _datastore() as datastore:
        for text in inside.stacks(inside.find_gangs(datastore, run_id)):
            click.echo(text)


@multinode.command(help="Have a run's gangs save and stop. They are not retried, and can be resumed.")
@click.argument("run_id")
def stop(run_id: str) -> None:
    from metaflow.util import get_username

    from ..schedulers import inside

    with _datastore() as datastore:
        for text in inside.stop(inside.find_gangs(datastore, run_id), get_username() or "someone"):
            click.echo(text)
