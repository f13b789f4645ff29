"""`metaflow multinode ...`: the commands that need no flow."""

import dataclasses
import json
import os
import sys
from typing import Any

from ..gang.errors import GangError
from ..internals import click

COUNT = click.IntRange(min=1)


class _OneLineErrors(click.Group):
    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except GangError as error:
            raise click.ClickException(f"{str(error).rstrip('.')}.") from None


@click.group()
def cli() -> None:
    pass


@cli.group(cls=_OneLineErrors, help="Rehearse and check multi-node training, and get at its checkpoints.")
def multinode() -> None:
    pass


@multinode.command(
    help="Run a command against AWS on this machine.",
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
    add_help_option=False,
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def sandbox(arguments: tuple[str, ...]) -> None:
    # A process of its own, so that nothing in the product imports moto.
    os.execv(sys.executable, [sys.executable, "-m", "metaflow_multinode_sandbox", *arguments])


@multinode.command(help="Check that this AWS account and Metaflow profile can run gangs. Starts nothing.")
@click.option("--queue", "queues", multiple=True, help="A queue to check, in place of the profile's.")
@click.option("--nodes", type=COUNT, help="The size of gang that limits and quotas must allow.")
def doctor(queues: tuple[str, ...], nodes: int | None) -> None:
    from ..schedulers import findings
    from ..schedulers.batch.doctor import examination, pool

    setup = pool.profile_setup(pool.profile_targets(queues), nodes)
    sys.exit(findings.report(examination.examine(setup), click.echo))


@multinode.command(help="List the checkpoints of a gang. SOURCE is FLOW/RUN/STEP, or one of its tasks.")
@click.argument("source")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def checkpoints(source: str, as_json: bool) -> None:
    from ..tasks.stored_checkpoints import list_checkpoints

    found = list_checkpoints(source)
    text = "\n".join(map(str, found)) or f"{source} has no complete checkpoint."
    click.echo(json.dumps(list(map(dataclasses.asdict, found))) if as_json else text)


@multinode.command(help="Write a model from a checkpoint of SOURCE (FLOW/RUN/STEP) into the folder TO.")
@click.argument("source")
@click.argument("to")
@click.option("--name", default="model", show_default=True, help="The name under which it was saved.")
@click.option("--format", default="safetensors", show_default=True, help="Or dcp, for torch's own format.")
@click.option("--which", help="The tag or the id of a checkpoint. By default the newest.")
def export(source: str, to: str, name: str, format: str, which: str | None) -> None:
    from ..tasks.stored_checkpoints import export_checkpoint

    click.echo(f"Wrote '{name}' to {export_checkpoint(source, to, name, format, which=which)}")


@multinode.command(help="Run a small gang that times all-reduce. Its instances are billed.")
@click.option("--nodes", type=COUNT, default=2, show_default=True)
@click.option("--instance-type", help="By default the first in METAFLOW_MULTINODE_QUEUES that is not a p3.")
@click.option("--queue", help="By default the instance type's pool, or Metaflow's queue.")
@click.option("--image", help="An image with torch. By default the profile's, or else one of AWS's.")
@click.option("--procs-per-node", type=COUNT, help="By default one for each GPU.")
@click.option("--megabytes", type=COUNT, help="Size of the large all-reduce. By default 256, or 16 on CPUs.")
@click.option("--queue-timeout", type=COUNT, default=1800, show_default=True, help="Seconds to wait for EC2.")
@click.option("--local", is_flag=True, help="Run on this machine.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def probe(
    nodes: int,
    queue: str | None,
    image: str | None,
    megabytes: int | None,
    local: bool,
    as_json: bool,
    **options: Any,
) -> None:
    from . import probe

    instance_type = options["instance_type"] = options["instance_type"] or probe.default_instance_type(queue)
    batch = None if local else {"queue": queue, "image": image or probe.default_image(instance_type)}
    where = "on this machine" if local else f"of {instance_type or 'any type'} on Batch"
    click.echo(f"Probing {nodes} nodes {where}.", err=True)
    figures = probe.run(probe.flow_source(nodes, megabytes, options, batch), on_batch=not local)
    click.echo(json.dumps(figures) if as_json else probe.report(figures))
    probe.require_efa_in_use(figures)
