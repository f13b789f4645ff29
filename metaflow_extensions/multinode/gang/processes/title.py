"""What `ps` shows for a process."""

import ctypes
import sys
from pathlib import Path


def show_role(role: str) -> None:
    """Overwrite the command line, of which Python has its own copy, and not the environment behind it."""
    if sys.platform != "linux":
        return
    # arg_start and arg_end are fields 48 and 49. Field 2 is the program's name, which may have spaces.
    start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
    if size := end - start:  # gVisor gives 0 for both.
        ctypes.memmove(start, f"multinode {role}".encode()[: size - 1].ljust(size, b"\0"), size)
