"""The store at MASTER_PORT, through which torch's ranks find each other. Each round has a fresh one."""

import itertools
import os
import signal
import socket
from datetime import timedelta
from typing import Any

from ...gang.machine import network
from ...gang.topology import Topology
from . import torch_build

PREFIX = "metaflow-multinode/"
LONG_WAIT = timedelta(days=7)
_renewals = itertools.count()


def serve(arguments: dict[str, Any], files: list[int]) -> None:
    """The process that hosts the store, and a further one each time that the ranks ask."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ranks that were sent it too may need the store to save.
    listener = socket.socket(fileno=files[0])
    address = listener.getsockname()[0]
    stores = [host(listener)]
    for count in itertools.count():
        wait_for_ever(stores[0], f"{PREFIX}wanted/{count}")
        stores.append(host(network.listen(address)))
        stores[0].set(f"{PREFIX}port/{count}", str(stores[-1].port))


def renew(topology: Topology) -> int:
    """Point MASTER_PORT at an empty store. A store keeps the addresses of a group that has ended."""
    count, store = next(_renewals), connect(topology)
    store.set(f"{PREFIX}wanted/{count}", "")
    os.environ["MASTER_PORT"] = store.get(f"{PREFIX}port/{count}").decode()
    return int(os.environ["MASTER_PORT"])


def was_used(topology: Topology) -> bool:
    """Ranks that have returned leave one key, whatever they did."""
    store = connect(topology)
    return bool(store.num_keys() > store.check([f"{PREFIX}shards/returned"]))


def for_shards(topology: Topology) -> Any:
    from torch.distributed import PrefixStore  # type: ignore[attr-defined]

    return PrefixStore(f"{PREFIX}shards", connect(topology))


def host(listener: socket.socket) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    # Given only an address, TCPStore would listen on all of them.
    address, port = listener.getsockname()
    return TCPStore(
        network.LOOPBACK if address == "0.0.0.0" else address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        # Until 2.8, only the older server takes a socket.
        use_libuv=not torch_build.is_older_than(2, 8),
    )


def connect(topology: Topology) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(topology.main_ip, topology.main_port, is_master=False, wait_for_workers=False)


def wait_for_ever(store: Any, key: str) -> None:
    from torch.distributed import DistStoreError

    while True:
        try:
            store.wait([key], LONG_WAIT)
            return
        except DistStoreError:
            continue
