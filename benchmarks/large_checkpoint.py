"""Rank 0 of thousands saves and restores its shard of a 70B model with AdamW under FSDP2.

It runs the real code. The other ranks are simulated: they are what they say to rank 0 through torch's store.
"""

import math
import multiprocessing
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from unittest import mock

from .trial import Sample

LLAMA_70B = {"layers": 80, "width": 8192, "heads": 1024, "hidden": 28672, "words": 128256}


def checkpoint_scale(repeats: int) -> Iterator[Sample]:
    """Once, whatever `repeats` is."""
    for ranks in 8000, 4000:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            for measure, value in pool.apply(simulate, (ranks,), LLAMA_70B).items():
                yield measure, f"{ranks:,} ranks", value


class Counted:
    """A directory that counts what is asked of it, and like S3 cannot be mapped into memory."""

    def __init__(self, path: str) -> None:
        from metaflow_extensions.multinode.storage.store import DirectoryStore

        self._store, self.requests, self.fetched = DirectoryStore(path), list[str](), list[int]()

    def __getattr__(self, name: str) -> Any:
        self.requests.append(name)
        return getattr(self._store, name)

    def get(self, key: str, target: IO[bytes], start: int = 0, length: int | None = None) -> None:
        self.requests.append("get")
        self._store.get(key, target, start, length)
        self.fetched.append(length or self._store.path_of(key).stat().st_size)


class OtherRanks:
    """torch's store, in which all others report as soon as rank 0 has."""

    def __init__(self, ranks: int, shapes: dict[str, list[Any]]) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._ranks, self._shapes, self.seconds = ranks, shapes, [0.0, 0.0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def set(self, key: str, data: Any) -> None:
        from metaflow_extensions.multinode.training.checkpoint.exchange import _decode, _encode

        self._store.set(key, data)
        number, _, whose = key.partition("/")
        if number.isdigit() and whose == "0":
            began, message = _clocks(), _decode(data)
            assert "error" not in message and self._report(message["value"], 0) == message["value"], message
            for rank in range(1, self._ranks):
                own = message | {"value": self._report(message["value"], rank)}
                self._store.set(f"{number}/{rank}", _encode(own))
            self._store.add(f"{number}/count", self._ranks - 1)
            self.seconds = [
                spent + now - then for spent, now, then in zip(self.seconds, _clocks(), began, strict=True)
            ]

    def _report(self, first: Any, rank: int) -> Any:
        if isinstance(first, dict) and "claims" in first:
            return first | {"claims": [self._claim(claim, rank) for claim in first["claims"]]}
        if rank and isinstance(first, list) and first and isinstance(first[0], list):  # answers
            return [["1" if keys[0].startswith("@random") else "0", []] for _, keys in first]
        return first

    def _claim(self, claim: list[Any], rank: int) -> list[Any]:
        keys, content, _, copy, _, _, whole, first_key = claim
        if copy < 0:
            return [
                keys,
                f"{content}{rank or ''}" if first_key.startswith("@random") else content,
                *claim[2:],
            ]
        boxes, elements = list[int](), 0
        for (rows, *rest), count in self._shapes[first_key.partition("/")[0]]:
            each = -(-rows // self._ranks)
            start, end = min(rank * each, rows), min((rank + 1) * each, rows)
            boxes += start, *[0] * len(rest), end - start, *rest
            elements += count * (end - start) * math.prod(rest)
        content += str(rank or "") if elements else "none"
        return [keys, content, 4 * elements, copy, boxes, elements, whole, first_key]


def simulate(ranks: int, layers: int, width: int, heads: int, hidden: int, words: int) -> dict[str, float]:
    import torch
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from metaflow_extensions.multinode.gang.topology import Topology
    from metaflow_extensions.multinode.training.checkpoint import Checkpoints, exchange, saving

    torch.set_num_threads(1)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    attention = [(width, width), (width, heads), (width, heads), (width, width)]
    block = [*attention, (width, hidden), (width, hidden), (hidden, width)] * layers
    with torch.device("meta"):
        linear = [nn.Linear(*each, bias=False) for each in (*block, (width, words), (width, words))]
        model = nn.Sequential(*linear, *(nn.RMSNorm(width) for _ in range(2 * layers + 1)))
    mesh = init_device_mesh("cpu", (ranks,))
    for layer in model:  # as fully_shard leaves it, which takes minutes over so many ranks
        whole: Any = layer.weight
        rows = torch.empty(-(-len(whole) // ranks), *whole.shape[1:])
        sharded = DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
        layer.weight = nn.Parameter(sharded)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        moments = {name: torch.empty_like(parameter.detach()) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    states = optimizer.state_dict()["state"]
    tensors: dict[str, dict[str, Any]] = {
        "model": model.state_dict(),
        "optimizer": {
            f"{i}/{name}": own[name] for i, own in states.items() for name in own if name != "step"
        },
    }
    shapes = {
        name: list(Counter(own[key].shape for key in sorted(own)).items()) for name, own in tensors.items()
    }
    shards = [tensor.to_local() for own in tensors.values() for tensor in own.values()]
    others, figures = OtherRanks(ranks, shapes), {}
    with (
        tempfile.TemporaryDirectory() as path,
        mock.patch.object(exchange, "shared_store", lambda *_: others),
        mock.patch.object(saving, "collectives_of", lambda _: 0),  # The fake backend does not count them.
    ):
        store: Any = Counted(path)
        checkpoints = Checkpoints(Topology(tuple(map(str, range(ranks))), 0, 0, 0, 1), store, keep=1)
        for step in 1, 2:  # The second also prunes.
            for shard in shards:
                shard.fill_(step)
            Path("/proc/self/clear_refs").write_text("5")
            store.requests, others.seconds, before, began = [], [0.0, 0.0], _peak_mb(), _clocks()
            checkpoints.save(model=model, optimizer=optimizer, step=step)
            for unit, now, then, theirs in zip(("s", "CPU s"), _clocks(), began, others.seconds, strict=True):
                figures[f"a whole save on rank 0 ({unit})"] = now - then - theirs
            figures.setdefault("memory that it takes, with torch's store (MB)", _peak_mb() - before)
        figures["its listings"] = store.requests.count("names") + store.requests.count("list")
        figures["its requests"] = len(store.requests)
        for shard in shards:
            shard.zero_()
        store.requests, store.fetched = [], []
        assert checkpoints.restore(model=model, optimizer=optimizer) == {"step": 2}
    restored = [*model.parameters(), *(own["exp_avg"] for own in optimizer.state.values())]
    assert all(bool(tensor.to_local().eq(2).all()) for tensor in restored)
    own_bytes = sum(shard.nbytes for shard in shards)
    figures["rank 0's own data (MB)"] = own_bytes / 1e6
    figures["fetched beside it in a restore (MB)"] = (sum(store.fetched) - own_bytes) / 1e6
    return figures | {"requests of that restore": len(store.requests)}


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def _peak_mb() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6
