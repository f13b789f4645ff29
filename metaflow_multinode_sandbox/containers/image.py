"""Stand-ins for container images: virtual environments of links to this Python's packages."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path


class Images:
    """No image has Metaflow or an extension of it, so those must come from the code package."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._hidden: dict[str, frozenset[str]] = {}
        self._built: dict[frozenset[str], Path] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        """With no index in reach, uv installs from this machine's cache, which `uv sync` has filled."""
        if not (uv := shutil.which("uv")):
            return {}
        cache, pythons = (
            subprocess.run([uv, kind, "dir"], capture_output=True, text=True).stdout.strip()
            for kind in ("cache", "python")
        )
        return {"UV_OFFLINE": "1", "UV_CACHE_DIR": cache, "UV_PYTHON_INSTALL_DIR": pythons}

    def define(self, name: str, without: Iterable[str]) -> None:
        self._hidden[name] = frozenset(map(_package_of, without))

    def bin_folder(self, name: str) -> Path:
        """The folder with the image's `python`, built on first use."""
        hidden = self._hidden.get(name, frozenset())
        with self._lock:
            if hidden not in self._built:
                self._built[hidden] = _build(self._folder / str(len(self._built)), hidden)
            return self._built[hidden]


def _build(root: Path, hidden: frozenset[str]) -> Path:
    version = "python{}.{}".format(*sys.version_info)
    scripts, site = root / "bin", root / "lib" / version / "site-packages"
    scripts.mkdir(parents=True)
    site.mkdir(parents=True)
    interpreter = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    (root / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\ninclude-system-site-packages = false\n")
    for name in ("python", "python3", version):
        (scripts / name).symlink_to(interpreter)
    if uv := shutil.which("uv"):  # Metaflow would download it.
        (scripts / "uv").symlink_to(os.path.abspath(uv))

    # A layer for each folder keeps namespace packages that span several of them whole.
    layers, hooks = [], []
    for number, source in enumerate(_package_folders()):
        layer = root / "layers" / str(number)
        layer.mkdir(parents=True)
        layers.append(str(layer))
        for entry in source.iterdir():
            package = _package_of(entry.name)
            if package in hidden or package == "pip" or package.startswith("metaflow"):
                continue
            (layer / entry.name).symlink_to(entry)
            # Editable installs of other packages work through an import hook.
            if entry.match("__editable__*.pth"):
                hooks += [line for line in entry.read_text().splitlines() if line.startswith("import ")]
    (root / "bytecode").mkdir()
    shutil.copy(Path(__file__).with_name("quick_start.py"), site / "_quick_start.py")
    hooks.append("import _quick_start; _quick_start.install()")
    (site / "layers.pth").write_text("\n".join([*layers, *hooks, ""]))
    shutil.copy(Path(__file__).with_name("pip_stub.py"), site / "pip.py")

    commands = {"pip": "pip:main", "pip3": "pip:main"}
    for distribution in metadata.distributions(path=layers):
        for point in distribution.entry_points.select(group="console_scripts"):
            commands.setdefault(point.name, f"{point.module}:{point.attr}")
    for name, target in commands.items():
        _write_script(scripts, name, target)
    return scripts


def _package_folders() -> list[Path]:
    """Where this process finds packages, with every .pth file already followed."""
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    # The first entry is the working directory.
    folders = dict.fromkeys(Path(entry).resolve() for entry in sys.path[1:] if os.path.isdir(entry))
    return [
        folder
        for folder in folders
        if folder not in (standard, standard / "lib-dynload")
        # A checkout of an extension would bring its tests and examples along.
        and not ((folder / "metaflow_extensions").is_dir() and (folder / "setup.py").exists())
    ]


def _package_of(file_name: str) -> str:
    """`torch` for `torch`, `torch.py`, `torch-2.13.dist-info` and `__editable__.torch-2.13.pth`."""
    name = re.sub(r"^__editable__[._]", "", file_name)
    return re.split(r"\.|-(?=\d)", name)[0].replace("-", "_").lower()


def _write_script(scripts: Path, name: str, target: str) -> None:
    path = scripts / name
    if path.exists():
        return
    module, _, function = target.partition(":")
    code = (
        f"import importlib, sys; del sys.path[0]; sys.argv[0] = {name!r}; "
        f"sys.exit(importlib.import_module({module!r}).{function}())"
    )
    path.write_text(f'#!/bin/sh\nexec {shlex.join([str(scripts / "python"), "-c", code])} "$@"\n')
    path.chmod(0o755)
