"""Which pods are the gang. The launcher decides it, and the pods read it from the datastore.

A pod says there that it is waiting. Once enough are, the launcher writes a lineup, and they start as nodes.
When a pod is replaced, the others stay, wait again, and get a new lineup with it.
"""

from dataclasses import asdict, dataclass

from ...tasks.records import LINEUP, Records


@dataclass(frozen=True)
class Lineup:
    launch_id: str
    pods: list[str | None]  # each machine's uid. None is a late spare, which any pod of that index may be.
    main_ip: str
    restarts: int
    began_at: float  # when the attempt's first lineup was written
    replacements: list[str]
    is_over: bool = False  # Too few of its pods are left.

    def has(self, machine: int, uid: str) -> bool:
        return self.pods[machine] in (uid, None)

    def publish(self, records: Records) -> None:
        records.put(LINEUP, asdict(self))


def current_lineup(records: Records) -> Lineup | None:
    return Lineup(**found) if (found := records.get(LINEUP)) else None


def report_waiting(records: Records, uid: str, after: Lineup | None) -> None:
    records.put(f"waiting_{uid}", after.launch_id if after else "")


def is_waiting(records: Records, uid: str, after: Lineup | None) -> bool:
    return bool(records.get(f"waiting_{uid}") == (after.launch_id if after else ""))
