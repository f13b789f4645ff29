"""Where a gang's node-hours go, and what they cost."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..plain import Json

USES = {
    "kept": "steps that were kept",
    "lost": "lost to failures",
    "unknown": "before failures, perhaps saved in a folder",
    "starting": "starting",
    "restarting": "restarting",
    "saving": "saving",
    "idle": "spares and idle nodes",
}
# Work since the last save is kept for as long as its round lives. These say what it becomes otherwise.
AT_RISK = {"unsaved": "lost", "unsure": "unknown"}


@dataclass
class Times:
    """Rank 0's seconds in this round. `saved` is the work in its last save, or None if it shows no saves."""

    set_up: float = 0.0
    saving: float = 0.0
    saved: float | None = None


class Ledger:
    def __init__(self) -> None:
        self._closed, self._round = defaultdict[str, float](float), 0.0  # in node-hours
        self._round_seconds, self._overhead = 0.0, "starting"
        self.times, self.has_snapshot = Times(), False

    def book(self, seconds: float, machines: int, at_work: int) -> None:
        """`at_work` is the number of nodes whose ranks run the step's body."""
        self._closed["idle" if at_work else self._overhead] += (machines - at_work) * seconds / 3600
        self._round += at_work * seconds / 3600
        self._round_seconds += seconds if at_work else 0

    def end_round(self, hours: Mapping[str, float] | None = None) -> None:
        """`hours` are those of the main node before this one."""
        self._closed = _settled(hours or self.hours(), has_survived=False)
        self._round, self._round_seconds, self._overhead = 0.0, 0.0, "restarting"
        self.times, self.has_snapshot = Times(), False

    def hours(self) -> dict[str, float]:
        hours, left, times = self._closed.copy(), self._round, self.times
        for use, seconds in ((self._overhead, times.set_up), ("saving", times.saving), ("kept", times.saved)):
            part = min(left, self._round * (seconds or 0) / (self._round_seconds or 1))
            hours[use] += part
            left -= part
        hours["unsure" if times.saved is None and self.has_snapshot else "unsaved"] += left
        return dict(hours)


def account(attempts: Iterable[Json], has_survived: bool, price: float | None = None) -> Json:
    """From the progress record of each attempt. `price` serves those that have none."""
    *earlier, last = attempts
    records = [each for each in (*earlier, last) if each.get("node_hours")]
    total, hours = sum(each["node_hours"] for each in records), defaultdict[str, float](float)
    for each in records:
        for use, part in _settled(each.get("hours", {}), has_survived and each is last).items():
            hours[use] += part
    prices = [each.get("price") or price or 0 for each in records]
    cost = sum(each["node_hours"] * price for each, price in zip(records, prices, strict=True))
    # An earlier release recorded only the total.
    is_itemised = bool(records) and all("hours" in each for each in records)
    return {
        "node_hours": total,
        "estimated_cost_usd": cost if records and all(prices) else None,
        "goodput": min(hours["kept"] / total, 1) if is_itemised else None,
        "node_hours_by_use": {use: hours[use] for use in USES} if is_itemised else None,
    }


def describe_rest(spent: Json) -> str:
    """The node-hours that are not goodput."""
    hours = sorted(spent["node_hours_by_use"].items(), key=lambda item: -item[1])
    shares = ((use, part / spent["node_hours"]) for use, part in hours if use != "kept")
    return ", ".join(f"{share:.1%} {USES[use]}" for use, share in shares if share >= 0.0005)


def describe_rate(amount: float | None) -> str:
    return f"{dollars(amount)} an hour, an estimate" if amount else "unknown. Set METAFLOW_MULTINODE_PRICE"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}"


def _settled(hours: Mapping[str, float], has_survived: bool) -> defaultdict[str, float]:
    settled = defaultdict[str, float](float)
    for use, part in hours.items():
        settled[use if use not in AT_RISK else "kept" if has_survived else AT_RISK[use]] += part
    return settled
