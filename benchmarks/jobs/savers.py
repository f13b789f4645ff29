"""Ways to save and restore a model, on disk and in S3. Each save is on the disk when it returns."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from metaflow import current

BLOCK_BYTES = 8 << 20


class Disk:
    def __str__(self) -> str:
        return "disk"

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with open(name, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def reading(self, name: str) -> Any:
        return open(name, "rb")

    def for_dcp(self, name: str) -> tuple[Any, Any]:
        return dcp.FileSystemWriter(name), dcp.FileSystemReader(name)

    def delete(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def files(self, tag: str) -> dict[str, int]:
        return {str(path): path.stat().st_size for path in Path(".metaflow").glob(f"**/tags/{tag}/*/*")}


class S3(Disk):
    """Through s3torchconnector."""

    def __init__(self) -> None:
        import boto3
        from s3torchconnector import S3Checkpoint, S3ClientConfig

        self._options = {"region": "us-east-1", "s3client_config": S3ClientConfig(force_path_style=True)}
        self._files, self._bucket = S3Checkpoint(**self._options), boto3.resource("s3").Bucket("bench")

    def __str__(self) -> str:
        return "S3"

    def writing(self, name: str) -> Any:
        return self._files.writer(f"s3://bench/{name}")

    def reading(self, name: str) -> Any:
        return self._files.reader(f"s3://bench/{name}")

    def for_dcp(self, name: str) -> tuple[Any, Any]:
        from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

        options = self._options | {"path": f"s3://bench/{name}"}
        return S3StorageWriter(**options), S3StorageReader(**options)

    def delete(self, folder: str) -> None:
        self._bucket.objects.filter(Prefix=f"{folder}/").delete()

    def files(self, tag: str) -> dict[str, int]:
        return {each.key: each.size for each in self._bucket.objects.all() if f"/tags/{tag}/" in each.key}


class Saver:
    name = "multinode"

    def __init__(self, kind: str, model: Any, place: Disk) -> None:
        self.gang, self.model, self.place = current.multinode, model, place
        self.is_sharded, self.tag = "sharded" in kind, "".join(filter(str.isalnum, kind))

    def save(self, turn: int) -> None:
        self.gang.checkpoint(self.tag, model=self.model)

    def load(self, turn: int) -> None:
        self.gang.restore(self.tag, model=self.model)


class Peer(Saver):
    def folder(self, turn: int) -> str:
        return f"peers/{self.tag}-{type(self).__name__}-{turn}"

    def save(self, turn: int) -> None:
        self.write(self.folder(turn))
        if self.gang.is_main:
            self.place.delete(self.folder(turn - 1))

    def write(self, folder: str) -> None:
        raise NotImplementedError


class TorchSave(Peer):
    """By rank 0, or each rank its own shards."""

    name = "torch.save"

    def write(self, folder: str) -> None:
        if self.is_sharded or self.gang.is_main:
            with self.place.writing(f"{folder}/{self.gang.rank}") as file:
                torch.save(self.model.state_dict(), file)

    def load(self, turn: int) -> None:
        with self.place.reading(f"{self.folder(turn)}/{self.gang.rank * self.is_sharded}") as file:
            self.model.load_state_dict(torch.load(file, weights_only=False))


class Dcp(Peer):
    name = "distributed.checkpoint"

    def write(self, folder: str) -> None:
        dcp.save(self.model.state_dict(), storage_writer=self.place.for_dcp(folder)[0])

    def load(self, turn: int) -> None:
        dcp.load(state := self.model.state_dict(), storage_reader=self.place.for_dcp(self.folder(turn))[1])
        self.model.load_state_dict(state)


class Raw(Peer):
    """Each rank writes half the model's size, and reads as much as it needs, through one buffer."""

    name = "raw bytes"

    def write(self, folder: str) -> None:
        block, size = (
            os.urandom(1 << 16) * (BLOCK_BYTES >> 16),
            sum(p.numel() * 4 for p in self.model.parameters()),
        )
        with self.place.writing(f"{folder}/{self.gang.rank}") as file:
            for _ in range(round(size / 2 / BLOCK_BYTES)):
                file.write(block)

    def load(self, turn: int) -> None:
        block = bytearray(BLOCK_BYTES)
        for rank in [self.gang.rank] if self.is_sharded else range(2):
            with self.place.reading(f"{self.folder(turn)}/{rank}") as file:
                while file.readinto(block):
                    pass


def all_for(kind: str, model: Any, place: Disk) -> list[Saver]:
    savers = [Saver, TorchSave] if "small" in kind else [Saver, TorchSave, Dcp, Raw]
    return [saver(kind, model, place) for saver in savers]
