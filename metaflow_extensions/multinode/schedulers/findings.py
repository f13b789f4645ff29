"""What a check found, and how it is shown."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

Status = Literal["ok", "warn", "FAIL", "skip"]


@dataclass(frozen=True)
class Finding:
    status: Status
    text: str  # what was seen and, unless all is well, the fix
    check: str = ""
    place: str = ""  # the queue that it is about

    @property
    def is_failure(self) -> bool:
        return self.status == "FAIL"


ok, warning, failure = partial(Finding, "ok"), partial(Finding, "warn"), partial(Finding, "FAIL")


def report(findings: Iterable[Finding], echo: Callable[[str], None]) -> int:
    """Print each finding as it comes. Returns the exit status."""
    counts: Counter[str] = Counter()
    place = ""
    for finding in findings:
        if finding.place != place:
            place = finding.place
            echo(f"\n{place}" if place else "")
        counts[finding.status] += 1
        echo(f"{finding.status:<5} {finding.check:<18} {' '.join(finding.text.split()).rstrip('.')}.")
    tally = f"{counts['ok']} passed, {counts['FAIL']} failed, {counts['warn']} in doubt"
    echo(f"\n{tally}, {counts['skip']} not checked.")
    return 1 if counts["FAIL"] else 0
