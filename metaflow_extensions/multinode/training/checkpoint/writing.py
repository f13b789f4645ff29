"""Store a save that the ranks have compared. Each writes its share of the data, and its own index."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple, cast

import torch

from ...storage.checkpoints import layout
from ...storage.checkpoints.history import History
from ...storage.checkpoints.layout import Chunk
from ...storage.store import THREADS
from .buffers import TensorFile
from .exchange import Exchange

# Less is written anew each time, which leaves a small checkpoint whole in its own folder.
_WORTH_BYTES = 1 << 20


class Share(NamedTuple):
    """The keys that all ranks of a team have alike, or with no `team` those of this rank alone."""

    team: str
    writers: int
    place: int
    keys: list[str]


class Draft(NamedTuple):
    """One rank's part of a checkpoint, with no place in the store yet."""

    manifest: layout.Manifest
    chunks: dict[str, Chunk]
    shares: list[Share]
    data: Mapping[str, torch.Tensor]


class _Stored(NamedTuple):
    file: str
    start: int
    own_bytes: int  # 0 if another rank wrote it


_Content = tuple[str, str, str, int]  # a team, a key, its checksums and its length


class Writer:
    """For one series. It remembers where its saves put what, so that frozen weights are written once.

    A team's members come to the same places without a word, since they have stored the same for that team.
    """

    def __init__(self, rank: int, history: History, keep: int) -> None:
        self._rank, self.history, self._keep = rank, history, keep
        self._stock: dict[str, dict[_Content, _Stored]] = {}  # by folder

    def write(
        self, call: str, exchange: Exchange, draft: Draft, before_commit: Callable[[str], None]
    ) -> None:
        history, contents = self.history, set(_contents(draft))
        folder, usable, staying = exchange.run(call, lambda: self._wanted(contents), self._begin, opens=False)
        self._stock = {each: held for each, held in self._stock.items() if each in staying}
        earlier = {
            content: stored._replace(file=f"{each}/{stored.file}")
            for each in usable
            for content, stored in self._stock[each].items()
        }
        placed: dict[_Content, _Stored] = {}
        files: dict[str, IO[bytes]] = {}

        def write() -> tuple[int, list[str]]:
            chunks, size = {}, 0
            for name, tensors in self._place(draft, earlier, placed).items():
                files[name] = cast(IO[bytes], TensorFile(tensors))
            for content in _contents(draft):
                file, start, own_bytes = placed.get(content) or earlier[content]
                chunks[content[1]], size = (*draft.chunks[content[1]][:-2], file, start), size + own_bytes
            index = {"id": draft.manifest["id"], "rank": self._rank, "chunks": chunks}
            files[layout.index_name(self._rank)] = io.BytesIO(layout.encode(index))
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(history.stores[0].put, [f"{folder}/{name}" for name in files], files.values()))
            before_commit(folder)
            return size, sorted({earlier[each].file.partition("/")[0] for each in contents - placed.keys()})

        def commit(reports: list[tuple[int, list[str]]]) -> list[str]:
            manifest, borrows = draft.manifest.copy(), {each for _, own in reports for each in own}
            manifest.update({"size": sum(size for size, _ in reports), "borrows": sorted(borrows)})
            return history.commit(folder, manifest, self._keep)

        unused = exchange.run(call, write, commit, opens=False)
        self._stock[folder] = placed
        if unused:
            # Most of their files have the names of today's. Rank 0 alone would take minutes over them all.
            exchange.run(
                call,
                lambda: history.delete_files(unused, files),
                lambda _: history.clear(unused),
                opens=False,
            )

    def _wanted(self, contents: set[_Content]) -> dict[str, tuple[int, int]]:
        """For each earlier folder that still has this rank's files: their wanted bytes, and all."""
        found = {}
        for folder, held in self._stock.items():
            wanted = [stored for content, stored in held.items() if stored.own_bytes and content in contents]
            found[folder] = sum(each.own_bytes for each in wanted), sum(e.own_bytes for e in held.values())
            files = {f"{folder}/{each.file}" for each in wanted}
            if not all(layout.exists(self.history.stores[0], file) for file in files):
                del found[folder]
        return found

    def _begin(self, reports: list[dict[str, tuple[int, int]]]) -> tuple[str, list[str], list[str]]:
        """A folder is used if half of it is still wanted. Less would keep too much else alive."""
        folder, staying = self.history.begin()
        usable = []
        for each in sorted(staying.intersection(*reports)):
            wanted, total = map(sum, zip(*(report[each] for report in reports), strict=True))
            usable += [each] if 2 * wanted >= total >= _WORTH_BYTES else []
        return folder, usable, sorted(staying)

    def _place(
        self, draft: Draft, earlier: Mapping[_Content, _Stored], placed: dict[_Content, _Stored]
    ) -> dict[str, list[torch.Tensor]]:
        """Fills `placed`, and returns the data files that this rank writes."""
        files, ends = defaultdict(list), defaultdict[str, int](int)
        for share in draft.shares:
            # The generators' states end a file, so that every restore notices if it is cut short.
            new = [
                c for c in _contents(draft, [share]) if c not in earlier or c[1].startswith(layout.RANDOMNESS)
            ]
            total, before = sum(content[3] for content in new) + 1, 0
            for content in new:
                size = content[3]
                place, before = (before + size // 2) * share.writers // total, before + size
                name = f"team-{share.team}-{place}.data" if share.team else f"rank-{self._rank:05d}.data"
                placed[content] = _Stored(name, ends[name], size * (place == share.place))
                ends[name] += size
                if size and place == share.place:
                    files[name].append(draft.data[content[1]])
        return files


def _contents(draft: Draft, shares: Sequence[Share] = ()) -> Iterator[_Content]:
    for share in shares or draft.shares:
        for key in share.keys:
            yield share.team, key, draft.chunks[key].checksums, draft.data[key].nbytes
