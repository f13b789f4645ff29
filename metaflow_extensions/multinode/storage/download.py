"""An S3 object or prefix as a local file or folder."""

import os
import re
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..gang.errors import GangError
from ..gang.machine.memory import readable
from .s3 import transfer_config

CONNECTIONS = 32
# boto3 bounds the bytes that it holds, and this bounds its bookkeeping.
MAX_PENDING_FILES = 1000
# pathlib takes one of the two slashes away.
URL = re.compile(r"s3://?(?P<bucket>[\w.-]+)(/(?P<key>.*))?", re.IGNORECASE | re.DOTALL)
DENIED = ("403", "AccessDenied")


def parse_url(url: str | os.PathLike[str]) -> tuple[str, str]:
    """The bucket and the key."""
    if not (found := URL.fullmatch(str(url).strip())):
        raise GangError(
            f"gang.download takes a URL such as 's3://bucket/file' or 's3://bucket/prefix/', and got "
            f"{str(url)!r}. To fetch from anywhere else, give gang.once_per_node a function that does it."
        )
    return found["bucket"], found["key"] or ""


def fetch(client: Any, bucket: str, key: str, target: Path) -> None:
    """Make `target` the object of that key, or else a folder of the objects below it."""
    url = f"s3://{bucket}/{key}"
    with _explaining(url):
        if (size := _size_of_object(client, bucket, key)) is not None:
            files, folders = {target: key}, set[Path]()
        else:
            prefix = f"{key}/" if key and not key.endswith("/") else key
            if not (sizes := dict(_list(client, bucket, prefix))):
                raise GangError(
                    f"There is no object at {url}, and none below it. Keys are case-sensitive, and a prefix "
                    "must end at a slash."
                )
            size, (files, folders) = sum(sizes.values()), _lay_out(sizes, prefix, target)
        if size > (free := shutil.disk_usage(target.parent).free):
            raise GangError(
                f"{url} holds {readable(size)}, and the disk of {target.parent} has {readable(free)} free. "
                "Give the node a larger disk, or name another with METAFLOW_MULTINODE_SCRATCH_DIRECTORY."
            )
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        _transfer(client, bucket, files)


def _size_of_object(client: Any, bucket: str, key: str) -> int | None:
    if not key or key.endswith("/"):
        return None
    try:
        return int(client.head_object(Bucket=bucket, Key=key)["ContentLength"])
    except client.exceptions.ClientError as error:
        # A role that may read only below the prefix is refused here, and can list all the same.
        if (code := error.response["Error"]["Code"]) in DENIED and any(_list(client, bucket, f"{key}/")):
            return None
        if code not in ("404", "NoSuchKey"):
            raise
        return None


def _list(client: Any, bucket: str, prefix: str) -> Iterator[tuple[str, int]]:
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        yield from ((entry["Key"], entry["Size"]) for entry in page.get("Contents", ()))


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


@contextmanager
def _explaining(url: str) -> Iterator[None]:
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
                "requester-pays bucket, which no permission opens, give gang.once_per_node a function that "
                "fetches with boto3 and RequestPayer='requester'"
            )
        raise GangError(f"Cannot download {url}: {reason}.") from None
    except BotoCoreError as error:
        raise GangError(f"Cannot download {url}: {error}.") from None
