"""A model or data set on the Hugging Face Hub, or a part of one, at one commit."""

import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ...gang.errors import GangError
from .source import Source, in_threads
from .web import Client, WebError, checksum

ADDRESS = re.compile(
    r"(?:(?P<kind>models|datasets|spaces)/)?(?!(?:models|datasets|spaces)/)(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII,
)
NEXT_PAGE = re.compile(r'<([^>]+)>; *rel="next"')
# The Hub does not tell strangers whether a repository exists.
REFUSED = (
    "Check the name and the revision. For a private or gated repository, give the step HF_TOKEN, as "
    "through @secrets"
)


class HubSource(Source):
    def __init__(self, address: str, pin: Callable[[str, Callable[[], str]], str]) -> None:
        """`pin` gives the commit that the gang has chosen for a revision, or else looks it up."""
        if not (found := ADDRESS.fullmatch(address)):
            raise GangError(
                f"hf://{address} names no repository. Write hf://owner/model or hf://datasets/owner/name, "
                "and after it @revision or /path if you need one."
            )
        self._kind, self._repository = found["kind"] or "models", found["repository"]
        self._revision, self._path = unquote(found["revision"] or "main"), (found["path"] or "").strip("/")
        self._endpoint, self._pin = (
            (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/"),
            pin,
        )
        self._api = f"{self._endpoint}/api/{self._kind}/{self._repository}"
        self._branch = f"hf://{self._kind}/{self._repository}@{self._revision}"
        super().__init__(f"{self._branch}/{self._path}", f"hf://{address}", self._path or self._repository)

    def fetch(self, target: Path) -> str:
        client = Client(self._endpoint, _authorization())
        revision = f"{self._api}/revision/{quote(self._revision, safe='')}"
        try:
            commit = self._pin(self._branch, lambda: str(_ask(client, revision)[0]["sha"]))
            files = [entry for entry in self._entries(client, commit) if entry["type"] == "file"]
            if not files:
                raise self.error(f"commit {commit} has no such file or folder")
            if any({"", ".."} & {*entry["path"].split("/")} for entry in files):
                raise self.error("the server lists a file outside the repository")
            self.require_room(sum(entry["size"] for entry in files), target.parent)
            print(f"Downloading {self} at commit {commit}.", file=sys.stderr)
            in_threads(lambda entry: self._fetch_file(client, commit, entry, target), files)
        except WebError as error:
            raise self.error(f"{error}. {REFUSED}" if error.status in (401, 403, 404) else error) from None
        except OSError as error:
            raise self.error(error) from None
        return commit

    def _entries(self, client: Client, commit: str) -> Iterator[dict[str, Any]]:
        def listed(folder: str, query: str = "") -> Iterator[dict[str, Any]]:
            url: str | None = f"{self._api}/tree/{commit}/{quote(folder)}".rstrip("/") + query
            while url:
                page, url = _ask(client, url)
                yield from page

        beside = listed(self._path.rpartition("/")[0]) if self._path else [{"path": "", "type": "directory"}]
        for entry in (entry for entry in beside if entry["path"] == self._path):
            yield from [entry] if entry["type"] == "file" else listed(self._path, "?recursive=true")

    def _fetch_file(self, client: Client, commit: str, entry: dict[str, Any], target: Path) -> None:
        path, kind = target / Path(entry["path"]).relative_to(self._path), f"{self._kind}/"
        path.parent.mkdir(parents=True, exist_ok=True)
        place = f"{kind.removeprefix('models/')}{self._repository}/resolve/{commit}/{quote(entry['path'])}"
        with path.open("w+b") as file:
            client.get(f"{self._endpoint}/{place}", file)
        # A large file is known by its SHA-256, and a small one by git's id.
        digest = hashlib.sha256() if entry.get("lfs") else hashlib.sha1(b"blob %d\0" % entry["size"])
        if checksum(path, digest) != (entry.get("lfs") or entry)["oid"]:
            raise self.error(f"{entry['path']} came with other contents than commit {commit} has")


def _ask(client: Client, url: str) -> tuple[Any, str | None]:
    """The answer, and the URL of its next page."""
    following = NEXT_PAGE.search(client.get(url, body := io.BytesIO()).get("Link", ""))
    try:
        return json.loads(body.getvalue()), following[1] if following else None
    except ValueError:
        raise WebError("the answer is not the Hub's. Check HF_ENDPOINT, and any proxy") from None


def _authorization() -> str | None:
    """From where Hugging Face's own libraries take it."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    file = Path(os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or f"{home}/token"))
    token = (os.environ.get("HF_TOKEN") or (file.read_text() if os.path.isfile(file) else "")).strip()
    if not re.fullmatch(r"[!-~]*", token):  # http.client would refuse it, and show it.
        raise GangError("The Hugging Face token has a space, a line break or another odd character in it.")
    return f"Bearer {token}" if token else None
