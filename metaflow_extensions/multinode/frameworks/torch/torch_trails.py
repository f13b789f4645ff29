"""Turns the entries of torch's flight recorder into calls that can be compared between ranks. Pure."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...gang.control.collectives import Trail

Entry = Mapping[str, Any]

DEFAULT_GROUP = "0"
# A trail is cut around the call that the rank is in, which under NCCL is far from the newest.
CALLS_BEFORE, CALLS_AFTER = 100, 20
MAX_GROUPS = 8
# In these, all ranks give as many numbers of one type. In others, such as all_to_all, they need not.
SYMMETRIC = {"all_reduce", "broadcast", "reduce", "all_gather", "_all_gather_base", "_reduce_scatter_base"}
DTYPES = {
    **{"Half": "float16", "Float": "float32", "Double": "float64", "Byte": "uint8"},
    **{"Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
}


def whole_calls(entries: Sequence[Entry]) -> list[Entry]:
    """One entry for each call, from entries in the order of their recording.

    NCCL records the parts of a coalesced call, which it never retires, and then the call itself under the
    same numbers. That last entry passes for a collective even if the parts are sends and receives.
    """
    calls: dict[object, Entry] = {}
    for entry in entries:
        backend, _, name = entry["profiling_name"].partition(":")
        key = (backend, entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"])
        if (part := calls.get(key)) and part["is_p2p"]:
            entry = {**part, "retired": entry["retired"]}
        elif not part and name == "coalesced":  # Its parts have left the recorder.
            entry = {**entry, "is_p2p": True}
        calls[key] = entry
    return list(calls.values())


def from_entries(entries: Sequence[Entry], members: Mapping[str, Sequence[int]]) -> list[Trail]:
    """`members` has the ranks of each group, by its name."""
    entries = [e for e in whole_calls(entries) if not e["is_p2p"] and e["process_group"][0] in members]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    # A group that is made again has the old name, a new id, and numbers that start afresh.
    generations: dict[tuple[str, str], dict[int, list[Entry]]] = {}
    for entry in entries:
        key = (entry["profiling_name"].partition(":")[0], entry["process_group"][0])
        generations[key] = generations.pop(key, {})
        generations[key].setdefault(entry["pg_id"], []).append(entry)
    kept = [(key, [*by_id.values()][-1]) for key, by_id in list(generations.items())[-MAX_GROUPS:]]
    pending = [entry for _, group in kept for entry in group if not entry["retired"]]
    current = min(pending or entries[-1:], key=lambda entry: entry["time_created_ns"], default=None)
    world_size = len(members[DEFAULT_GROUP])
    return [
        _trail(
            f"{backend} {name}/{len(generations[backend, name])}", members[name], world_size, group, current
        )
        for (backend, name), group in kept
    ]


def _trail(
    name: str, members: Sequence[int], world_size: int, entries: Sequence[Entry], current: Entry | None
) -> Trail:
    numbered = {int(entry["collective_seq_id"]): entry for entry in entries}
    middle = min((number for number in numbered if not numbered[number]["retired"]), default=max(numbered))
    first, last = max(middle - CALLS_BEFORE, min(numbered)), min(middle + CALLS_AFTER, max(numbered))
    return Trail(
        name,
        members=[] if len(members) == world_size else members,
        first=first,
        calls=[_describe(numbered[n]) if n in numbered else "" for n in range(first, last + 1)],
        entered=max(numbered),
        current=middle if any(entry is current for entry in entries) else None,
        is_pending=not numbered[middle]["retired"],
    )


def _describe(entry: Entry) -> str:
    name: str = entry["profiling_name"].rpartition(":")[2]
    if name not in SYMMETRIC or not entry["input_dtypes"]:
        return name
    dtype = entry["input_dtypes"][0]
    return f"{name} of {sum(map(math.prod, entry['input_sizes']))} {DTYPES.get(dtype, dtype.lower())}"
