"""Write one value of a checkpoint in a format that other tools read, holding one tensor at a time."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import WriteItem
from torch.utils._pytree import tree_map_only

from ...gang.errors import GangError
from ...storage.checkpoints.history import History
from .buffers import TensorFile
from .catalog import restorations

Fetch = Callable[[torch.Tensor], torch.Tensor]
_SAFETENSORS_TYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "bool": "BOOL",
}


def export(history: History, to: str | os.PathLike[str], name: str, format: str) -> Path:
    write = {"safetensors": _write_safetensors, "dcp": _write_dcp}.get(str(format).strip().lower())
    if write is None:
        raise GangError(f"Unknown format={format!r}. Use 'safetensors' or 'dcp'.")
    folder = Path(to).expanduser()
    if "://" in str(to) or folder.is_file():
        raise GangError(f"Cannot export to '{to}'. Give a folder on this machine.")
    [restoration] = restorations(history, [name])
    state = restoration.read([name], lazily=True)[name]
    if not isinstance(state, Mapping):
        raise GangError(
            f"'{name}' was saved as a {type(state).__name__}. Export a model or a state_dict(), "
            "and get other values with read_checkpoint()."
        )
    state = dict(state) if name in restoration.objects else _without_wrappers(state)
    folder.mkdir(parents=True, exist_ok=True)
    # A checkpoint may prove damaged half way, and must then leave an earlier export as it was.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
        write(Path(partial), name, state, restoration.fetch)
        for file_name, text in restoration.files_of(name).items():
            Path(partial, file_name).write_text(text, encoding="utf-8")
        for file in sorted(Path(partial).iterdir(), key=lambda file: file.name == ".metadata"):
            file.replace(folder / file.name)
    return folder


def _without_wrappers(state: Mapping[Any, Any]) -> dict[str, Any]:
    """A state_dict() that was saved in place of its model has the names of DDP and torch.compile."""
    plain = {str(key).replace("_orig_mod.", ""): value for key, value in state.items()}
    if all(key.startswith("module.") for key in plain):
        return {key.removeprefix("module."): value for key, value in plain.items()}
    return plain


def _write_safetensors(folder: Path, name: str, state: dict[str, Any], fetch: Fetch) -> None:
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    if unfit := [key for key, value in state.items() if key not in tensors and value is not None]:
        raise GangError(f"safetensors holds only tensors, and '{name}' has '{unfit[0]}'. Use format='dcp'.")
    # Wide types first, so that each tensor is aligned when the file is mapped into memory.
    keys = sorted(tensors, key=lambda key: -tensors[key].element_size())
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        tensor = tensors[key]
        dtype = _SAFETENSORS_TYPES.get(str(tensor.dtype).removeprefix("torch."))
        if dtype is None:
            raise GangError(f"safetensors has no {tensor.dtype}, the type of '{key}'. Use format='dcp'.")
        offsets = [end, end := end + tensor.nbytes]
        header[key] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            shutil.copyfileobj(TensorFile([fetch(tensors[key])]), file, 1 << 20)


def _write_dcp(folder: Path, name: str, state: dict[str, Any], fetch: Fetch) -> None:
    class Planner(DefaultSavePlanner):
        def transform_object(self, write_item: WriteItem, object: Any) -> Any:
            return super().transform_object(write_item, tree_map_only(torch.Tensor, fetch, object))

    # The writer holds all the tensors of a file. dcp.save() would wait for the default group's other ranks.
    planner, writer = Planner(), FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    planner.set_up_planner(state, is_coordinator=True)
    writer.set_up_storage_writer(True)
    plans, metadata = planner.create_global_plan([writer.prepare_local_plan(planner.create_local_plan())])
    [plan] = writer.prepare_global_plan(plans)
    writer.finish(metadata, [writer.write_data(planner.finish_plan(plan), planner).wait()])
