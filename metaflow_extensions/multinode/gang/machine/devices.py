"""What a machine offers its ranks: GPUs, cores and an MPS daemon.

GPUs are read from nvidia-smi, because a process that has initialised CUDA can neither fork ranks nor
change which devices it sees.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import GangError

# Without persistence mode, the first call on a node with eight GPUs takes tens of seconds.
_SMI_TIMEOUT_S = 60.0
_RELEVANT_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS")
_USE = "index,uuid,utilization.gpu,memory.used"
_GPU_LINE = re.compile(r"GPU (?P<index>\d+): .*\(UUID: (?P<uuid>[^)]+)\)")
_MIG_LINE = re.compile(r"MIG \S*?(?P<gb>\d+)gb\S*\s+Device\s+\d+: \(UUID: (?P<uuid>[^)]+)\)")


@dataclass(frozen=True)
class Gpu:
    """A whole GPU or a MIG slice. `selector` is what picks it in CUDA_VISIBLE_DEVICES."""

    selector: str
    uuid: str
    memory_bytes: int | None = None
    is_mig: bool = False


@dataclass(frozen=True)
class Machine:
    """The devices that this process may use, and the user's settings that bear on them.

    `cores` lists the threads of one physical core next to each other. `cpu_quota` is the cgroup's
    allowance, in cores.
    """

    gpus: tuple[Gpu, ...] = ()
    cores: tuple[int, ...] = (0,)
    cpu_quota: float | None = None
    environ: Mapping[str, str] = field(default_factory=dict)
    mps_directory: str | None = None
    gpus_ignored: bool = False
    notes: tuple[str, ...] = ()

    @property
    def usable_cores(self) -> tuple[int, ...]:
        """As many of the cores as the quota can keep busy."""
        return self.cores if self.cpu_quota is None else self.cores[: max(1, int(self.cpu_quota))]


class _NoDriver(Exception):
    """nvidia-smi is installed but reports no working GPU, as in a CUDA image on a CPU machine."""


def discover_machine(environ: Mapping[str, str], *, ignore_gpus: bool = False) -> Machine:
    """Look at this machine as a process with `environ` would see it. Never initialises CUDA."""
    machine = Machine(
        cores=_allowed_cores(),
        cpu_quota=cpu_quota(),
        environ={name: environ[name] for name in _RELEVANT_VARIABLES if name in environ},
        gpus_ignored=ignore_gpus,
    )
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    program = shutil.which("nvidia-smi", path=environ.get("PATH"))
    if ignore_gpus or program is None or visible in ("", "-1"):
        return machine
    try:
        listing = _ask(program, environ, "-L")
        memory = _ask(program, environ, "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits")
    except _NoDriver as error:
        return replace(machine, notes=(f"Running on the CPU, because nvidia-smi failed: {error}",))
    gpus = visible_gpus(listing, memory, visible)
    if visible and not gpus:
        note = f"Running on the CPU, because CUDA_VISIBLE_DEVICES={visible} selects no GPU of this machine."
        return replace(machine, notes=(note,))
    return replace(machine, gpus=gpus, mps_directory=_mps_directory(environ))


def visible_gpus(listing: str, memory: str, visible: str | None) -> tuple[Gpu, ...]:
    """The devices that CUDA_VISIBLE_DEVICES=`visible` leaves of those that nvidia-smi lists.

    A GPU in MIG mode stands for its slices. As in CUDA, an entry that matches nothing ends the list, and
    a repeated one voids it.
    """
    cards = _parse_cards(listing, memory)
    if visible is None:
        return tuple(gpu for card, slices in cards.items() for gpu in slices or [card])
    chosen: list[Gpu] = []
    for entry in visible.split(","):
        matches = _select(cards, entry.strip())
        if not matches:
            break
        chosen += matches
    return tuple(chosen) if len({gpu.uuid for gpu in chosen}) == len(chosen) else ()


def _parse_cards(listing: str, memory: str) -> dict[Gpu, list[Gpu]]:
    """Each physical GPU with its MIG slices."""
    # GPUs that share the host's memory report "[N/A]".
    sizes = {uuid: int(mib) << 20 for uuid, mib in re.findall(r"^(\S+), *(\d+)\s*$", memory, re.MULTILINE)}
    cards: dict[Gpu, list[Gpu]] = {}
    slices: list[Gpu] = []
    for line in listing.splitlines():
        if found := _GPU_LINE.match(line.strip()):
            slices = cards.setdefault(Gpu(found["index"], found["uuid"], sizes.get(found["uuid"])), [])
        elif found := _MIG_LINE.match(line.strip()):
            slices.append(Gpu(found["uuid"], found["uuid"], int(found["gb"]) << 30, is_mig=True))
    return cards


def _select(cards: Mapping[Gpu, Sequence[Gpu]], entry: str) -> Sequence[Gpu]:
    """What one entry names: an index, a UUID or an unambiguous start of one."""
    if entry.isdecimal():
        matches = [card for card in cards if int(card.selector) == int(entry)]
    elif entry.startswith("GPU-"):
        matches = [card for card in cards if card.uuid.startswith(entry)]
    elif entry.startswith("MIG-"):
        matches = [gpu for slices in cards.values() for gpu in slices if gpu.uuid.startswith(entry)]
        if not matches and any(entry.startswith(f"MIG-{card.uuid}/") for card in cards if cards[card]):
            # Newer drivers accept MIG-<GPU>/<instance>/<instance> but no longer list it.
            return [Gpu(entry, entry, is_mig=True)]
    else:
        matches = []
    if len(matches) != 1:
        return []
    return cards.get(matches[0]) or [replace(matches[0], selector=entry)]


def selector_of(device: str, environ: Mapping[str, str]) -> str:
    """What picks a device, as it is numbered under `environ`, in CUDA_VISIBLE_DEVICES. Empty for the CPU."""
    index, visible = device.partition(":")[2], environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[int(index)].strip() if index and visible else index


def measure_use(selectors: Sequence[str]) -> list[dict[str, int]]:
    listing = ""
    with suppress(_NoDriver, GangError):
        listing = _ask("nvidia-smi", os.environ, f"--query-gpu={_USE}", "--format=csv,noheader,nounits")
    return [use_of(selector, listing) for selector in selectors]


def use_of(selector: str, listing: str) -> dict[str, int]:
    """Empty where nvidia-smi does not say, as for a MIG slice."""
    for index, uuid, percent, mib in re.findall(r"^(\d+), (\S+), (\d+), (\d+)$", listing, re.MULTILINE):
        if selector and (selector == index or uuid.startswith(selector)):
            return {"gpu_percent": int(percent), "gpu_memory": int(mib) << 20}
    return {}


def _ask(program: str, environ: Mapping[str, str], *arguments: str) -> str:
    try:
        done = subprocess.run(
            [program, *arguments],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SMI_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise GangError(
            f"nvidia-smi did not answer within {_SMI_TIMEOUT_S:g} s, so the GPU driver may be stuck. "
            "Repair or replace this machine, or set CUDA_VISIBLE_DEVICES='' to run on the CPU."
        ) from None
    except OSError as error:
        raise _NoDriver(error) from None
    if done.returncode:
        raise _NoDriver(" ".join((done.stdout + done.stderr).split()) or f"exit code {done.returncode}")
    return done.stdout


def _mps_directory(environ: Mapping[str, str]) -> str | None:
    directory = environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"
    return directory if os.path.exists(os.path.join(directory, "control")) else None


def _allowed_cores() -> tuple[int, ...]:
    if not hasattr(os, "sched_getaffinity"):  # macOS
        return tuple(range(os.cpu_count() or 1))
    return tuple(sorted(os.sched_getaffinity(0), key=lambda core: (_first_sibling(core), core)))


def _first_sibling(core: int) -> int:
    siblings = _read(Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"))
    found = re.match(r"\d+", siblings)
    return int(found[0]) if found else core


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU limit, in cores, on this process's cgroup (v1 or v2) or one above it."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own cgroup at the mount point, whatever the path says.
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            if found := re.fullmatch(r"(\d+) (\d+)", " ".join(_read(folder / name) for name in files)):
                quotas.append(int(found[1]) / int(found[2]))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
