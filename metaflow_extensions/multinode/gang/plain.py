"""Dataclasses from JSON, by their annotations. `dataclasses.asdict` goes the other way."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

from .errors import GangError

T = TypeVar("T")
Json = dict[str, Any]


def revive(kind: type[T], data: Mapping[str, Any]) -> T:
    """Fields that the class no longer has are passed over."""
    return cast(T, _reviver(cast(Any, kind))(data))


def readable(record: Json, version: int, what: str, error: type[GangError] = GangError) -> Json:
    """A stored record, unless its format is later than `version`."""
    if record["version"] > version:
        raise error(f"A newer metaflow-multinode stored {what}. Upgrade metaflow-multinode to read it.")
    return record


@cache
def _reviver(kind: Any) -> Callable[[Any], Any]:
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part not in (NoneType, ...)]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {field.name: _reviver(cast(Any, field.type)) for field in dataclasses.fields(kind)}
        return lambda data: kind(**{name: fields[name](data[name]) for name in fields.keys() & data.keys()})
    if origin is UnionType and len(parts) == 1:
        return lambda data: None if data is None else _reviver(parts[0])(data)
    if origin in (tuple, list, Sequence):
        return lambda data: (tuple if origin is tuple else list)(map(_reviver(parts[0]), data))
    if origin in (dict, Mapping):
        return lambda data: {parts[0](key): _reviver(parts[1])(value) for key, value in data.items()}
    return lambda data: data
