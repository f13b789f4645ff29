"""How much memory a process holds, and how much its node may."""

import contextlib
import os
from pathlib import Path

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def resident() -> int | None:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * PAGE_BYTES
    return None


def limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * PAGE_BYTES]
    for path in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def available() -> int:
    """What can be had without ending a process, on the machine and in its container."""
    free = _field("/proc/meminfo", "MemAvailable:") * 1024 or limit()
    taken = sum(_field("/sys/fs/cgroup/memory.stat", name) for name in ("anon", "shmem"))
    taken += sum(_field("/sys/fs/cgroup/memory/memory.stat", name) for name in ("total_rss", "total_shmem"))
    return max(min(free, limit() - taken), 0)


def _field(path: str, name: str) -> int:
    with contextlib.suppress(OSError, ValueError):
        words = Path(path).read_text().split()
        return int(words[words.index(name) + 1])
    return 0


def to_spare(processes: int) -> int:
    """What each of so many like this one may take for a moment: a quarter of the rest of its share."""
    return (limit() // processes - (resident() or 0)) // 4


def readable(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
