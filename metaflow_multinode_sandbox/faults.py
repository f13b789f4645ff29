"""What can be made to go wrong, and the server's table of the faults in force."""

import threading
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from .remote import Remote

_HOLDABLE = ("SUBMITTED", "PENDING", "RUNNABLE", "STARTING")


class Faults:
    """Injects faults into a running sandbox.

    `action` (such as `batch:SubmitJob`), `role`, `queue` and a job's `name` are shell patterns.
    The user's own calls have the role `""`. `times=None` means until `reset`.
    """

    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def throttle(self, action: str, times: int | None = 1, *, role: str = "*") -> None:
        """Answer with HTTP 429. boto3's own retries count towards `times`."""
        self._add("throttle", action, role, times)

    def deny(self, action: str, times: int | None = None, *, role: str = "*") -> None:
        """Answer as AWS does to a caller who lacks the permission."""
        self._add("deny", action, role, times)

    def lose_reply(self, action: str, times: int | None = 1, *, role: str = "*") -> None:
        """Carry the action out, then drop the connection."""
        self._add("lose_reply", action, role, times)

    def empty_describe_jobs(self, times: int | None = 1, *, role: str = "*") -> None:
        """Let DescribeJobs find nothing, as it can just after SubmitJob."""
        self._add("empty", "batch:DescribeJobs", role, times)

    def page_size(self, size: int) -> None:
        """Cut Batch's listings into pages of at most this size."""
        self._remote("add_fault", kind="page_size", value=size)

    def vcpu_quota(self, vcpus: int, code: str = "*") -> None:
        """Set EC2's on-demand quotas. A job that alone exceeds one stays RUNNABLE, with no reason."""
        self._remote("add_fault", kind="quota", target=code, value=vcpus)

    def invalidate(self, name: str) -> None:
        """Let Batch describe a queue or a compute environment as INVALID. The latter starts no job."""
        self._add("invalid", name, "*", None)

    def dry_queue(self, queue: str = "*") -> None:
        """Keep the queue's jobs RUNNABLE for lack of capacity, until `release`."""
        self._add("dry_queue", queue, "*", None)

    def hold(self, status: str, *, name: str = "*") -> None:
        """Keep jobs in a state before RUNNING, until `release`."""
        if status not in _HOLDABLE:
            raise ValueError(f"A job can be held in {', '.join(_HOLDABLE)}, not in {status}.")
        self._add("hold", status, name, None)

    def never_start(self, node: int, *, name: str = "*") -> None:
        """Keep a child node from starting, until `release`."""
        self._add("never_start", str(node), name, None)

    def fail_bootstrap(self, node: int, times: int | None = 1, *, name: str = "*") -> None:
        """Let a node of a multi-node job exit with status 1 before its command runs."""
        self._add("fail_bootstrap", str(node), name, times)

    def ignore_unhandled_sigterm(self) -> None:
        """Drop SIGTERM unless the first process has a handler, as Linux does for a container's pid 1."""
        self._add("ignore_unhandled_sigterm", "*", "*", None)

    def stop_wait(self, seconds: float) -> None:
        """Change the time between SIGTERM and SIGKILL."""
        self._remote("add_fault", kind="stop_wait", value=seconds)

    def lose_host(self, job_id: str, node: int = 0, *, sigterm: bool = False) -> None:
        """Take a running container's instance away: at once, or after SIGTERM and the stop wait."""
        self._remote("lose_host", job_id=job_id, node=node, sigterm=sigterm)

    def partition(self, job_id: str, node: int, *, cut: bool = True) -> None:
        """Silently drop all of a node's packets, or stop doing so. Needs network namespaces."""
        self._remote("partition", job_id=job_id, node=node, cut=cut)

    def fast_forward(self, job_id: str, seconds: float) -> None:
        """Age a job: its creation time, and the clock behind its timeout and its queue's time limits."""
        self._remote("fast_forward", job_id=job_id, seconds=seconds)

    def time_out(self, execution: str = "*") -> None:
        """Let the time limit of a running execution expire now. Its state machine must have one."""
        self._remote("time_out", execution=execution)

    def release(self) -> None:
        """Lift `dry_queue`, `hold` and `never_start`."""
        self._remote("clear_faults", kinds=["dry_queue", "hold", "never_start"])

    def reset(self) -> None:
        """Lift every fault."""
        self._remote("clear_faults")

    def _add(self, kind: str, target: str, scope: str, times: int | None) -> None:
        self._remote("add_fault", kind=kind, target=target, scope=scope, times=times)


@dataclass
class Fault:
    """`target` is an action, queue, state or node; `scope` is the caller's role or the job's name."""

    kind: str
    target: str = "*"
    scope: str = "*"
    times: int | None = None
    value: float = 0


class FaultTable:
    def __init__(self) -> None:
        self._faults: list[Fault] = []
        self._lock = threading.Lock()

    def add(self, fault: Fault) -> None:
        with self._lock:
            self._faults.insert(0, fault)

    def clear(self, kinds: Collection[str] | None = None) -> None:
        with self._lock:
            self._faults = [f for f in self._faults if kinds is not None and f.kind not in kinds]

    def take(self, kind: str, target: str = "", scope: str = "") -> Fault | None:
        """Return the newest fault that applies, and use up one of its times."""
        with self._lock:
            for fault in self._faults:
                applies = fnmatchcase(target, fault.target) and fnmatchcase(scope, fault.scope)
                if fault.kind == kind and applies and fault.times != 0:
                    if fault.times is not None:
                        fault.times -= 1
                    return fault
        return None

    def value(self, kind: str, default: float) -> float:
        fault = self.take(kind)
        return fault.value if fault else default
