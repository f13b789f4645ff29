"""In a gang with spares, a machine runs this until it knows which node it is. It is no Metaflow task yet."""

import asyncio
import socket
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ..gang.control.board import reach_main_node
from ..gang.control.wire import ChannelClosed, serialise
from ..gang.errors import GangError
from ..gang.failure import Failure, from_setup_error
from ..gang.machine.placement import NodePlacement
from ..gang.node.lines import write_all
from ..gang.spec import GangSpec
from .inspection import inspect_node
from .records import Records


async def _wait_for_node(arguments: dict[str, Any], runner: int) -> Failure | None:
    spec, host, trouble = GangSpec.from_json(arguments["spec"]), socket.gethostname(), None
    try:
        inspect_node(spec, NodePlacement.from_json(arguments["placement"]), warns=False)
    except Exception as error:
        trouble = from_setup_error(error, host=host)
    try:
        records = Records(spec, arguments["launch_id"])
        _, channel = await reach_main_node(spec.step, arguments["main_ip"], records)
        place = {"machine": arguments["machine"], "host": host, "ip": channel.local_ip}
        channel.send("check_in", node=None, facts={}, trouble=trouble and asdict(trouble), **place)
        answer = await channel.receive()
    except ChannelClosed as closed:
        return trouble or Failure("lost", f"the main node was lost: {closed}", node=0)
    except GangError as error:
        return from_setup_error(error, host=host)
    write_all(runner, serialise(answer.pop("type"), **answer))
    # Until its node has checked in, this connection is what shows that the machine is there.
    with suppress(ChannelClosed):
        while "node" in answer:
            await channel.receive()
    return None


def main(arguments: dict[str, Any], files: list[int]) -> None:
    """Tells its runner one thing: an assignment, that it is dismissed, or that it has failed."""
    if failure := asyncio.run(_wait_for_node(arguments, files[0])):
        write_all(files[0], serialise("failed", failure=asdict(failure)))
