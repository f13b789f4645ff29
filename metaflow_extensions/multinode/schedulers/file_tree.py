"""Gives a node the folders that lay around the flow where `run` was typed, and the same working directory.

The top of a code package is the flow's folder. So what lies elsewhere is packed in TREE, and a node links the
top's files into their place there.
"""

import json
import os
from collections.abc import Collection
from pathlib import Path

TREE, LAYOUT = Path(".multinode/tree"), Path(".multinode/layout.json")
LOCAL_METADATA = ".metaflow"


def members(
    files: Collection[Path], packaged: Collection[str], flow_directory: Path, start: Path
) -> dict[str, Path | bytes]:
    """What to add to a package that has the names `packaged`, by name."""
    root = _root(files, flow_directory, start)
    below = {str(path.relative_to(flow_directory)): path for path in files if flow_directory in path.parents}
    added: dict[str, Path | bytes] = {name: below[name] for name in below.keys() - packaged}
    if not root == start == flow_directory:
        added |= {str(TREE / path.relative_to(root)): path for path in {*files} - {*below.values()}}
        layout = {
            "flow": str(flow_directory.relative_to(root)),
            "start": str(start.relative_to(root)),
            "top": sorted({*packaged, *below}),
        }
        added[str(LAYOUT)] = json.dumps(layout).encode()
    return dict(sorted(added.items()))


def places(files: Collection[Path], flow_directory: Path, start: Path) -> dict[Path, Path]:
    """Where the package has each file."""
    root = _root(files, flow_directory, start)
    return {
        path: path.relative_to(flow_directory)
        if flow_directory in path.parents
        else TREE / path.relative_to(root)
        for path in files
    }


def _root(files: Collection[Path], flow_directory: Path, start: Path) -> Path:
    return Path(os.path.commonpath([flow_directory, start, *files]))


def enter() -> Path:
    """Call once, in the unpacked package. Changes the working directory, and returns the flow's folder."""
    if not LAYOUT.exists():
        return Path.cwd()
    layout = json.loads(LAYOUT.read_text())
    flow_directory, start = (TREE.absolute() / str(layout[key]) for key in ("flow", "start"))
    for name in layout["top"]:
        (flow_directory / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(name, flow_directory / name)
    start.mkdir(parents=True, exist_ok=True)
    # Metaflow keeps the task's metadata and @conda's manifest there, under the working directory.
    os.rename(LOCAL_METADATA, start / LOCAL_METADATA)
    os.chdir(start)
    os.environ["PWD"] = str(start)
    return flow_directory
