"""Blobs in S3, through a boto3 client that the caller provides."""

import io
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import IO, Any

from .store import BLOCK_BYTES, THREADS

# S3's limits on a part that is not the last.
MIN_PART_BYTES, _MAX_COPIED_BYTES = 5 << 20, 5 << 30
_READ_ATTEMPTS = 4


class S3Store:
    """Blobs under s3://`bucket`/`prefix`/.

    `client_factory` is called once, on first use. `put_arguments` go with every upload, for example
    {"ServerSideEncryption": "aws:kms"}.
    """

    def __init__(
        self,
        client_factory: Callable[[], Any],
        bucket: str,
        prefix: str,
        put_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._client_factory = client_factory
        self._bucket = bucket
        # The slash keeps gang "1" from listing, and pruning, gang "10".
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._put_arguments = dict(put_arguments or {})
        self._lock = threading.Lock()
        self._made_client: Any = None

    def __str__(self) -> str:
        return f"s3://{self._bucket}/{self._prefix}"

    @property
    def _client(self) -> Any:
        # Using a boto3 client is thread-safe, but making one is not.
        with self._lock:
            if self._made_client is None:
                self._made_client = self._client_factory()
            return self._made_client

    def put(self, key: str, source: IO[bytes]) -> None:
        # boto3 sends a large file in parts, holding only a few, and aborts the upload if one fails.
        self._client.upload_fileobj(
            source, self._bucket, self._prefix + key, dict(self._put_arguments), Config=transfer_config()
        )

    def create(self, key: str, content: bytes) -> None:
        """Store it unless the key exists. Of those who try at once, one at most succeeds."""
        try:
            self._client.put_object(
                Bucket=self._bucket,
                Key=self._prefix + key,
                Body=content,
                IfNoneMatch="*",
                **self._put_arguments,
            )
        except self._client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] not in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise

    def append(self, key: str, size: int, more: Iterable[bytes]) -> None:
        """Put `more` behind the blob's first `size` bytes, which S3 copies.

        `size`, unless it is 0, and each block but the last must be MIN_PART_BYTES or more.
        """
        place = {"Bucket": self._bucket, "Key": self._prefix + key}
        upload = place | {
            "UploadId": self._client.create_multipart_upload(**place, **self._put_arguments)["UploadId"]
        }
        try:
            count, tags = -(-size // _MAX_COPIED_BYTES), []
            for part in range(count):
                span = f"bytes={size * part // count}-{size * (part + 1) // count - 1}"
                copied = self._client.upload_part_copy(
                    **upload, PartNumber=part + 1, CopySource=place, CopySourceRange=span
                )
                tags.append(copied["CopyPartResult"]["ETag"])
            for block in more:
                tags.append(self._client.upload_part(**upload, PartNumber=len(tags) + 1, Body=block)["ETag"])
            parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
            self._client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
        except Exception:
            with suppress(Exception):
                self._client.abort_multipart_upload(**upload)
            raise

    def get(self, key: str, target: IO[bytes], start: int = 0, length: int | None = None) -> None:
        end = None if length is None else start + length
        for attempt in range(1, _READ_ATTEMPTS + 1):
            if start == end:
                return
            with closing(self._open(key, start, end)) as body:
                while True:
                    try:
                        block = body.read(BLOCK_BYTES)
                    except Exception:
                        # boto3 retries requests, but not a connection that breaks in mid-body.
                        if attempt == _READ_ATTEMPTS:
                            raise
                        break
                    if not block:
                        return
                    target.write(block)
                    start += len(block)

    def _open(self, key: str, start: int, end: int | None) -> Any:
        request = {"Bucket": self._bucket, "Key": self._prefix + key}
        if start or end:
            request["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        try:
            return self._client.get_object(**request)["Body"]
        except self._client.exceptions.NoSuchKey:
            raise FileNotFoundError(f"{self}{key}") from None
        except self._client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] != "InvalidRange":
                raise
            return io.BytesIO()  # past the end, as in a file

    def list(self) -> list[str]:
        found = self._entries("list_objects_v2", "Contents", "")
        return [entry["Key"].removeprefix(self._prefix) for entry in found]

    def names(self, prefix: str = "") -> Sequence[str]:
        paginator = self._client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix, Delimiter="/")
        found = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
        return sorted(name.removeprefix(self._prefix) for name in found if name)

    def delete(self, key: str) -> None:
        if not key.endswith("/"):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)
            return
        self._abort_uploads(key)
        keys = [entry["Key"] for entry in self._entries("list_objects_v2", "Contents", key)]
        # One by one: many S3-compatible stores refuse DeleteObjects, or the checksum that boto3 gives it.
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda each: self._client.delete_object(Bucket=self._bucket, Key=each), keys))

    def _abort_uploads(self, folder: str) -> None:
        """Free the parts that a killed upload left: no listing shows them, but they are billed."""
        try:
            for upload in self._entries("list_multipart_uploads", "Uploads", folder):
                self._client.abort_multipart_upload(
                    Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )
        except self._client.exceptions.ClientError as error:
            # Many job roles may not do this, and leave it to a lifecycle rule.
            if error.response["Error"]["Code"] not in ("AccessDenied", "NoSuchUpload", "NotImplemented"):
                raise

    def _entries(self, operation: str, field: str, folder: str) -> tuple[dict[str, Any], ...]:
        paginator = self._client.get_paginator(operation)
        pages = paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + folder)
        return tuple(entry for page in pages for entry in page.get(field, ()))


def transfer_config(**settings: Any) -> Any:
    """A boto3 TransferConfig that keeps to the client that it is used with.

    On instances such as p4d, boto3 otherwise hands transfers to awscrt, which ignores the client's endpoint.
    """
    from boto3.s3.transfer import TransferConfig

    return TransferConfig(preferred_transfer_client="classic", **settings)


def split_s3_url(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key
