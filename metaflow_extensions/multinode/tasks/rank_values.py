"""A node has one value for each artifact. Where its ranks gave several, all are stored and none is chosen.

Stored artifacts name `RankValues` in this module.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from metaflow import FlowSpec, Task

from .. import internals
from ..gang.errors import GangError

VERSION = 1
NOTE = "multinode"  # in Metaflow's own record of an artifact: the version, and how many ranks set it
USES = (
    "bool int float complex index bytes hash len iter reversed contains getitem setitem delitem call "
    "eq ne lt le gt ge neg pos abs invert round trunc floor ceil fspath enter array"
)
OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"


class RankValues:
    """Stands for an artifact that the ranks of a node gave different contents. Showing it is no use of it."""

    __slots__ = ("_name", "_places", "_version")

    def __init__(self, version: int, name: str, places: list[Any]) -> None:
        """`places` says where the datastore has the value of each rank that set it."""
        self._version, self._name, self._places = version, name, places

    def __reduce__(self) -> Any:
        return RankValues, (self._version, self._name, self._places)

    def __repr__(self) -> str:
        return f"<{self._name} differs between ranks: use api.rank_values(input, {self._name!r})>"

    def __format__(self, form: str) -> str:
        return self._refuse() if form else repr(self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)  # Notebooks, `copy` and `pprint` ask every object for such names.
        self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        # Neither an AttributeError nor a TypeError, which callers take for a "no".
        raise GangError(
            f"The ranks of a node gave self.{self._name} different contents, so it has no one value. "
            f"api.rank_values(input, {self._name!r}) lists them all. For one value, set it on one rank only."
        )


for _use in (*USES.split(), *(side + name for name in OPERATORS.split() for side in ("", "r"))):
    setattr(RankValues, f"__{_use}__", RankValues._refuse)


def rank_values(source: Any, name: str) -> list[Any]:
    """The value that each rank of a node gave an artifact, in rank order, without ranks that left it alone.

    `source` is an input of the gang's join, or a `Task` of the gang's step.
    """
    if not isinstance(source, FlowSpec | Task) or not isinstance(name, str):
        raise GangError(
            "rank_values takes one input of a join, or one Task, and an artifact's name, as in "
            f"rank_values(inputs[0], 'loss'). It got a {type(source).__name__} and {name!r}."
        )
    task = (
        internals.task_datastore_of(source) if isinstance(source, FlowSpec) else internals.open_task(source)
    )
    if task is None or name not in task:
        raise GangError(f"That task has no artifact named {name!r}.")
    value = task[name]
    if isinstance(value, RankValues):
        _check_version(value._version, name)
        return internals.load_values(internals.flow_datastore_of(task), value._places)
    note = task.ds_metadata["info"][name].get(NOTE, {"version": VERSION, "ranks": 1})
    _check_version(note["version"], name)
    return [value] * int(note["ranks"])


def combine(flow_datastore: Any, reports: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """What a node stores, and the names on which its ranks differ.

    Each rank reports the `digests` of what it set, and where it stored those that no lower rank has too.
    """
    stored: dict[str, Any] = {"objects": {}, "info": {}}
    places: dict[str, list[Any]] = {}
    first: dict[tuple[str, str], Any] = {}
    for report in reports:
        for name, digest in report["digests"].items():
            if name in report["objects"]:
                first[name, digest] = report["objects"][name], report["info"][name]
            places.setdefault(name, []).append(first[name, digest])
    differing = sorted(name for name, each in places.items() if len({key for key, _ in each}) > 1)
    if differing:
        stand_ins = ((name, RankValues(VERSION, name, places[name])) for name in differing)
        stored = internals.store_values(flow_datastore, stand_ins)
    for name in places.keys() - differing:
        key, info = places[name][0]
        stored["objects"][name] = key
        stored["info"][name] = info | {NOTE: {"version": VERSION, "ranks": len(places[name])}}
    return stored, differing


def announcement(names: Sequence[str]) -> str:
    return (
        f"This node's ranks gave {', '.join(f'self.{name}' for name in names)} different contents. All are "
        f"stored: read them with api.rank_values(input, {names[0]!r}). Any other use raises an error."
    )


def _check_version(version: int, name: str) -> None:
    if version > VERSION:
        raise GangError(f"self.{name} was stored by a newer metaflow-multinode. Upgrade it here.")
