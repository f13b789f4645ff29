"""An S3 object or prefix as a local file or folder."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...gang.errors import GangError
from ..s3 import transfer_config
from .source import Source, digest_of

CONNECTIONS = 32
# boto3 bounds the bytes that it holds, and this bounds its bookkeeping.
MAX_PENDING_FILES = 1000
DENIED = ("403", "AccessDenied")


class BucketSource(Source):
    def __init__(self, address: str, client: Callable[[], Any]) -> None:
        self._client, (self._bucket, _, self._key) = client, address.partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket):
            raise GangError(f"s3://{address} names no bucket. Write s3://bucket/file or s3://bucket/prefix/.")
        super().__init__(url := f"s3://{self._bucket}/{self._key}", url, url)

    def fetch(self, target: Path) -> str:
        """The object of that key, or else a folder of the objects below it."""
        client, bucket, key = self._client(), self._bucket, self._key
        prefix = f"{key}/" if key and not key.endswith("/") else key

        def look() -> dict[str, tuple[int, str]]:
            return _object(client, bucket, key) or dict(_list(client, bucket, prefix))

        with self._explaining():
            if not (found := look()):
                raise GangError(
                    f"There is no object at {self}, and none below it. Keys are case-sensitive, and a prefix "
                    "must end at a slash."
                )
            sizes = {name: size for name, (size, _) in found.items()}
            is_object = key != prefix and key in found
            files, folders = ({target: key}, set()) if is_object else _lay_out(sizes, prefix, target)
            self.require_room(sum(sizes.values()), target.parent)
            for folder in folders:
                folder.mkdir(parents=True, exist_ok=True)
            _transfer(client, bucket, files)
            if not look().items() >= found.items():
                raise self.error("it changed while it was fetched. Let whatever writes there finish first")
        return digest_of((name, tag) for name, (_, tag) in found.items())

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except ClientError as error:
            code, reason = error.response["Error"]["Code"], str(error)
            if code == "NoSuchBucket":
                reason = "there is no such bucket"
            elif code in DENIED:
                # S3 gives a requester-pays bucket's refusal no code of its own.
                reason = (
                    "access is denied. The job's role needs s3:GetObject and s3:ListBucket there. If it is a "
                    "requester-pays bucket, which no permission opens, give gang.once_per_node a function "
                    "that fetches with boto3 and RequestPayer='requester'"
                )
            raise self.error(reason) from None
        except BotoCoreError as error:
            raise self.error(error) from None


def _object(client: Any, bucket: str, key: str) -> dict[str, tuple[int, str]]:
    if not key or key.endswith("/"):
        return {}
    try:
        head = client.head_object(Bucket=bucket, Key=key)
    except client.exceptions.ClientError as error:
        # A role that may read only below the prefix is refused here, and can list all the same.
        if (code := error.response["Error"]["Code"]) in DENIED and any(_list(client, bucket, f"{key}/")):
            return {}
        if code not in ("404", "NoSuchKey"):
            raise
        return {}
    return {key: (head["ContentLength"], head["ETag"])}


def _list(client: Any, bucket: str, prefix: str) -> Iterator[tuple[str, tuple[int, str]]]:
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        yield from ((entry["Key"], (entry["Size"], entry["ETag"])) for entry in page.get("Contents", ()))


def _lay_out(sizes: dict[str, int], prefix: str, target: Path) -> tuple[dict[Path, str], set[Path]]:
    """The key of each file, and the folders. A key is any text, so not every prefix fits on a disk."""
    files: dict[Path, str] = {}
    folders = {target}
    for key, size in sizes.items():
        if ".." in (parts := key.removeprefix(prefix).split("/")):
            raise _unfit(key, "has '..' in its path")
        path = target.joinpath(*parts)
        folders.update(path.parents[: len(path.parts) - len(target.parts)])
        if key.endswith("/") and not size:
            folders.add(path)
        elif files.setdefault(path, key) != key:
            raise _unfit(key, f"would be the same file as {files[path]!r}")
    for path in folders & files.keys():
        # Some tools mark a folder with an empty object of its name.
        if sizes[key := files.pop(path)]:
            raise _unfit(key, "would be both a file and a folder")
    return files, folders


def _unfit(key: str, reason: str) -> GangError:
    return GangError(f"The S3 key {key!r} {reason}. Rename it, or download a prefix that does not hold it.")


def _transfer(client: Any, bucket: str, files: dict[Path, str]) -> None:
    """Many objects at once, and a large one in many ranges."""
    from boto3.s3.transfer import create_transfer_manager

    with create_transfer_manager(client, transfer_config(max_concurrency=CONNECTIONS)) as manager:
        pending: deque[Any] = deque()
        for path, key in files.items():
            pending.append(manager.download(bucket, key, str(path)))
            if len(pending) == MAX_PENDING_FILES:
                pending.popleft().result()
        for transfer in pending:
            transfer.result()
