"""Rank 0's part in a save: it compares a few digests from each rank, and never sees a rank's tensors.

A rank sorts its pieces into groups, and claims each. Ranks whose claims name the same boxes of the same
tensors are a team. If their contents differ too, each member holds its checksums against the leader's. What a
whole team has alike, a few members write for all. The rest each rank writes itself.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...gang.errors import GangError
from ...storage.checkpoints import layout

# A restore makes a request for each writer's file.
_BYTES_PER_WRITER, _MOST_WRITERS = 8 << 20, 64


class Claim(NamedTuple):
    keys: str  # a digest of the group's keys, types and shapes
    content: str
    nbytes: int
    copy: int  # as of a piece
    boxes: Sequence[int]  # of shards: offsets and sizes, for each distinct shape
    elements: int
    of_elements: int
    first_key: str


class Order(NamedTuple):
    """Rank 0's answer to a claim."""

    team: str  # empty for a rank that is alone
    writers: int
    place: int  # among the writers, or -1
    leader: int  # -1 unless the team's contents differ
    tells_keys: bool


class Answer(NamedTuple):
    """A rank's answer to an order."""

    odd: str  # in hex: a bit for each piece that is not as the leader's
    keys: Sequence[str]


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class Teams:
    def __init__(self, claims: Sequence[Sequence[Claim]]) -> None:
        self._claims = claims
        self._holders: dict[str, list[tuple[int, Claim]]] = defaultdict(list)
        self._teams: dict[object, list[tuple[int, int]]] = defaultdict(list)  # a rank, and which claim
        for rank, own in enumerate(claims):
            for index, claim in enumerate(own):
                self._holders[claim.keys].append((rank, claim))
                self._teams[claim.keys, tuple(claim.boxes)].append((rank, index))
        self.grids: dict[str, list[list[int]]] = {}
        self._cut_otherwise: dict[str, int] = {}  # by keys: a rank whose copy has other boxes than the first
        for keys, holders in self._holders.items():
            if holders[0][1].copy >= 0:
                self._check_copies(keys, holders)
                self.grids[keys] = layout.to_runs([[rank, each.copy, *each.boxes] for rank, each in holders])

    def orders(self) -> list[list[Order]]:
        # Teams of the same ranks share their files.
        sizes: dict[tuple[int, ...], int] = defaultdict(int)
        for members in self._teams.values():
            sizes[tuple(rank for rank, _ in members)] += self._claim(members[0]).nbytes
        found: list[dict[int, Order]] = [{} for _ in self._claims]
        for members in self._teams.values():
            ranks, keys = tuple(rank for rank, _ in members), self._claim(members[0]).keys
            writers = min(len(ranks), _MOST_WRITERS, 1 + sizes[ranks] // _BYTES_PER_WRITER)
            places = {ranks[place * len(ranks) // writers]: place for place in range(writers)}
            team = digest(ranks)[:12] if len(ranks) > 1 else ""
            leader = ranks[0] if len({self._claim(each).content for each in members}) > 1 else -1
            for rank, index in members:
                is_first = rank == self._holders[keys][0][0]
                found[rank][index] = Order(team, writers, places.get(rank, -1), leader, is_first)
        return [[own[index] for index in range(len(own))] for own in found]

    def settle(self, answers: Sequence[Sequence[Answer]]) -> list[list[str]]:
        """For each claim, the pieces in which any of its team is odd. Fills `uneven` and `elsewhere`."""
        lists = {
            claim.keys: answer.keys
            for own, said in zip(self._claims, answers, strict=True)
            for claim, answer in zip(own, said, strict=True)
            if answer.keys
        }
        self.uneven: dict[str, int] = {}  # by key, a rank that has another copy than a lower one
        homes: dict[str, int] = {}
        for keys, holders in self._holders.items():
            for key in lists[keys]:
                if key in homes or keys in self._cut_otherwise:
                    self.uneven.setdefault(key, self._cut_otherwise.get(keys, holders[0][0]))
                homes.setdefault(key, holders[0][0])
        self.elsewhere = {key: rank for key, rank in homes.items() if rank}
        found = [["0"] * len(own) for own in self._claims]
        for members in self._teams.values():
            odd, names = 0, lists[self._claim(members[0]).keys]
            for rank, index in members:
                if new := int(answers[rank][index].odd, 16) & ~odd:
                    odd |= new
                    for bit in (bit for bit in range(new.bit_length()) if new >> bit & 1):
                        self.uneven.setdefault(names[bit], rank)
            for rank, index in members if odd else ():
                found[rank][index] = f"{odd:x}"
        return found

    def _claim(self, member: tuple[int, int]) -> Claim:
        return self._claims[member[0]][member[1]]

    def _check_copies(self, keys: str, holders: list[tuple[int, Claim]]) -> None:
        copies: dict[int, list[Claim]] = defaultdict(list)
        for _, claim in holders:
            copies[claim.copy].append(claim)
        first = None
        for copy, parts in copies.items():
            if sum(part.elements for part in parts) != parts[0].of_elements:
                raise GangError(
                    f"The ranks' parts of '{parts[0].first_key}' do not make up one tensor. "
                    "Every rank must pass the same model, sharded in the same way."
                )
            boxes = {tuple(part.boxes) for part in parts}
            if boxes != (first := first or boxes):
                self._cut_otherwise.setdefault(keys, copy)


def disagreements(uneven: Mapping[str, int], forms: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """For each object that is not the same on all ranks, a phrase that says where."""
    found: dict[str, str] = {}
    for key, rank in uneven.items():
        found.setdefault(layout.name_of(key), f"rank {rank} has another '{key}'")
    for rank, own in enumerate(forms):
        for name, form in own.items():
            if form != forms[0].get(name, form):
                found.setdefault(name, f"rank {rank} has another state than rank 0")
    return {name: where for name, where in found.items() if name in forms[0] and name.isidentifier()}
