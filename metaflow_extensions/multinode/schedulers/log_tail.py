"""Shows remote nodes' stored logs as they grow."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from .. import internals
from ..storage.s3 import split_s3_url
from ..tasks.logs import log_format
from ..tasks.logs.console import Console
from ..tasks.logs.node_log import STREAM_NAMES
from ..tasks.records import Records

READERS = 8  # within boto3's ten connections
MAX_READS_PER_SECOND = 100
NOTHING_NEW = ("NoSuchKey", "InvalidRange")


class LogTail:
    """Works in its own thread, so that neither S3 nor a slow console delays the launcher."""

    def __init__(self, records: Records, console: Console) -> None:
        self._records, self._console = records, console
        self._s3: Any = None  # made anew after an error, in case the credentials have been renewed
        nodes = range(records.spec.num_nodes)
        self._offsets = {(node, stream): 0 for node in nodes for stream in STREAM_NAMES}
        self._is_last_pass = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def finish(self) -> None:
        self._is_last_pass.set()
        self.start()
        self._thread.join()

    def _follow(self) -> None:
        started = time.monotonic()
        with ThreadPoolExecutor(READERS) as pool:
            while True:
                is_last_pass = self._is_last_pass.is_set()
                with suppress(Exception):
                    # Metaflow's adaptive retries would hold the logs back long after an outage.
                    if self._s3 is None and self._records.datastore.TYPE == "s3":
                        self._s3 = internals.s3_client(retries={"mode": "standard"})
                contents = pool.map(partial(self._read, self._s3), self._offsets)
                for (node, stream), content in zip(self._offsets, contents, strict=True):
                    shown = (log_format.for_console(line + b"\n", node) for line in content.split(b"\n")[:-1])
                    self._console.show(stream, list(filter(None, shown)))
                if is_last_pass:
                    return
                by_age = min(0.5 + (time.monotonic() - started) / 60, 10)
                self._is_last_pass.wait(max(by_age, len(self._offsets) / MAX_READS_PER_SECOND))

    def _read(self, s3: Any, log: tuple[int, int]) -> bytes:
        node, stream = log
        url = self._records.task(node, "w").get_log_location("task", STREAM_NAMES[stream])
        try:
            content = _read_from(s3, url, self._offsets[log])
        except Exception as error:  # The next pass makes up for it.
            if (getattr(error, "response", None) or {}).get("Error", {}).get("Code") not in NOTHING_NEW:
                self._s3 = None
            return b""
        self._offsets[log] += len(content)
        return content


def _read_from(s3: Any, url: str, offset: int) -> bytes:
    if url.startswith("s3://"):
        bucket, key = split_s3_url(url)
        return bytes(s3.get_object(Bucket=bucket, Key=key, Range=f"bytes={offset}-")["Body"].read())
    with open(url, "rb") as file:
        file.seek(offset)
        content = file.read()
    return content[: content.rfind(b"\n") + 1]  # A line may be half written.
