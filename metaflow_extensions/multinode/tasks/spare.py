"""The process in which an agent waits for a node. It is no Metaflow task yet."""

import asyncio
import os
import socket
from typing import Any

from ..gang.control.wire import Message, serialise
from ..gang.failure import OUTAGE_STATUS, from_setup_error
from ..gang.machine.placement import NodePlacement
from ..gang.membership.waiting import Applicant, Waiting
from ..gang.node.lines import write_all
from ..gang.plain import revive
from ..gang.spec import GangSpec
from ..storage.outages import Patience
from . import checkpoint_places
from .inspection import inspect_node
from .records import Records


def main(arguments: dict[str, Any], files: list[int]) -> None:
    spec, host, trouble = revive(GangSpec, arguments["spec"]), socket.gethostname(), None
    checkpoint_places.patience = Patience(
        spec.step.tuning.outage_limit, on_spent=lambda _: os._exit(OUTAGE_STATUS)
    )
    try:
        inspect_node(spec, revive(NodePlacement, arguments["placement"]), warns=False)
    except Exception as error:
        trouble = from_setup_error(error, host=host)

    def tell(message: Message) -> None:
        write_all(files[0], serialise(message))

    me = Applicant(arguments["machine"], host, trouble, arguments["former_main"])
    asyncio.run(Waiting(spec, Records(spec, arguments["launch_id"]), arguments["main_ip"], me, tell).run())
