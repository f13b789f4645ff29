"""A file on a web server. A broken transfer goes on where it was, and credentials stay with their host."""

import base64
import hashlib
import random
import ssl
import string
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.message import Message
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from ...gang.errors import GangError
from ..store import BLOCK_BYTES
from .source import Source

# The seconds between tries that bring no new byte, unless the server asks for more.
PAUSES = (0.5, 1, 2, 4, 8, 16)
LONGEST_PAUSE, SILENCE_SECONDS = 300, 60


class WebError(Exception):
    """Its text follows "Cannot download ...:", and has no URL, since one may be signed."""

    def __init__(self, reason: str, status: int = 0) -> None:
        super().__init__(reason)
        self.status = status


class WebSource(Source):
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(quote(url, safe=string.punctuation))
            host, _ = parts.netloc.rpartition("@")[2], parts.port
        except ValueError:
            raise GangError("The URL given to gang.download has no valid host and port.") from None
        super().__init__(url, f"{parts.scheme}://{host}{parts.path}", unquote(parts.path))
        self._url, self._authorization = parts._replace(netloc=host).geturl(), None
        if parts.username is not None:
            pair = unquote(f"{parts.username}:{parts.password or ''}")
            self._authorization = f"Basic {base64.b64encode(pair.encode()).decode()}"

    def fetch(self, target: Path) -> str:
        try:
            with target.open("w+b") as file:
                client = Client(self._url, self._authorization)
                client.get(self._url, file, lambda size: self.require_room(size, target.parent))
            return checksum(target, hashlib.sha256())
        except (WebError, OSError) as error:
            raise self.error(error) from None


class Client(urllib.request.BaseHandler):
    """Sends `authorization` to the scheme, host and port of `home` alone, wherever it is redirected."""

    def __init__(self, home: str, authorization: str | None) -> None:
        self._home, self._authorization = urlsplit(home), authorization
        self._opener = urllib.request.build_opener(self)

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        """urllib calls this before each request, a redirected one too."""
        place = urlsplit(request.full_url)
        if place.scheme not in (self._home.scheme, "https"):
            raise WebError(f"the server redirects to {place.scheme}://, which anyone on the way could alter")
        if self._authorization and place[:2] == self._home[:2]:
            request.add_unredirected_header("Authorization", self._authorization)
        return request

    https_request = ftp_request = http_request

    def get(self, url: str, file: IO[bytes], on_size: Callable[[int], None] = lambda _: None) -> Message:
        """Write all of the body to the empty `file`, and return the headers."""
        tag: str | None = None
        pauses, most = iter(PAUSES), 0
        while True:
            # Two parts fit only if the server vouches that they are of one version.
            rest = {"Range": f"bytes={file.tell()}-", "If-Range": tag} if tag and file.tell() else {}
            request = urllib.request.Request(url, headers={"User-Agent": "metaflow-multinode", **rest})
            try:
                with _passing(), self._opener.open(request, timeout=SILENCE_SECONDS) as reply:
                    headers: Message = reply.headers
                    if reply.status == 200:
                        file.seek(0)
                        file.truncate()
                        tag = None if (tag := headers["ETag"] or "W/").startswith("W/") else tag
                    elif not (rest and _is_rest(reply, file.tell(), tag)):
                        tag = None
                        raise _Passing(f"the server answers {reply.status}, with less than was asked for")
                    if reply.length is None and not reply.chunked:
                        raise WebError(
                            "the server does not say where the file ends, so a part could pass for all of "
                            "it. Give gang.once_per_node a function that fetches it and checks it"
                        )
                    on_size(reply.length or 0)
                    _copy_body(reply, file)
                    return headers
            except _Passing as trouble:
                if file.tell() > most:
                    pauses, most = iter(PAUSES), file.tell()
                if (pause := next(pauses, None)) is None:
                    raise WebError(f"{trouble}, after {len(PAUSES) + 1} tries") from None
                # So that a gang's nodes do not all come back at once. The global generator is the user's.
                time.sleep(max(pause * random.SystemRandom().uniform(1, 1.5), trouble.asked_pause))


class _Passing(Exception):
    def __init__(self, reason: str, asked_pause: int = 0) -> None:
        super().__init__(reason)
        self.asked_pause = min(asked_pause, LONGEST_PAUSE)


@contextmanager
def _passing() -> Iterator[None]:
    """Sorts the network's errors into those that may pass and those that will not."""
    try:
        yield
    except HTTPError as error:
        error.close()
        reason, asked = f"the server answers {error.code}", error.headers.get("Retry-After", "")
        if error.code in (408, 429) or error.code >= 500:
            raise _Passing(reason, int(asked) if asked.isdecimal() else 0) from None
        raise WebError(reason, error.code) from None
    except IncompleteRead:
        raise _Passing("the connection ended before the file did") from None
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", None) if isinstance(error, urllib.error.URLError) else error
        is_refused_by_proxy = str(cause).startswith("Tunnel connection failed: 4")
        if isinstance(cause, ssl.SSLCertVerificationError | str) or is_refused_by_proxy:
            raise WebError(str(cause)) from None
        raise _Passing(str(cause) if isinstance(cause, OSError) else type(cause).__name__) from None


def _is_rest(reply: Any, start: int, tag: str | None) -> bool:
    end = start + (reply.length or 0)
    return (reply.headers["Content-Range"], reply.headers["ETag"]) == (f"bytes {start}-{end - 1}/{end}", tag)


def _copy_body(reply: Any, file: IO[bytes]) -> None:
    while block := reply.read(BLOCK_BYTES):
        try:
            file.write(block)
        except OSError as error:
            raise WebError(f"the node's disk fails: {error}") from None
    if reply.length:  # what is still due, of which a read in blocks does not complain
        raise IncompleteRead(b"")


def checksum(path: Path, digest: Any) -> str:
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return str(digest.hexdigest())
