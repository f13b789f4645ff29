import hashlib
import json
import os
import re
import shutil
import threading
import traceback
import uuid
from contextlib import ExitStack, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from storage.moto_s3 import BUCKET, connect, patient_client

from metaflow_extensions.multinode import internals
from metaflow_extensions.multinode.gang.errors import GangError, OutageError
from metaflow_extensions.multinode.gang.framework import Framework
from metaflow_extensions.multinode.storage.download import Pins, disk, source_of, web
from metaflow_extensions.multinode.storage.outages import Patience
from metaflow_extensions.multinode.storage.store import DirectoryStore
from metaflow_extensions.multinode.tasks import checkpoint_places
from metaflow_extensions.multinode.tasks.preparation import Preparations
from metaflow_multinode_sandbox import account
from metaflow_multinode_sandbox.clients import ClientFactory


def fetch(url, target, client=None, pins=None):
    """As a node does, but for the lock and the rename."""
    pins = pins or Pins(DirectoryStore(target.with_name(f"pins-{uuid.uuid4().hex}")), [], "0")
    source = source_of(url, lambda: client, pins)
    pins.require_same(source, source.fetch(target))
    return target


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def download(aws, tmp_path):
    """Puts objects into a new bucket, and fetches one key of it."""
    client, bucket = aws.client("s3"), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)

    def run(objects, key, bucket=bucket):
        for name, body in objects.items():
            client.put_object(Bucket=bucket, Key=name, Body=body)
        return fetch(f"s3://{bucket}/{key}", tmp_path / "got", client)

    return run


@pytest.mark.parametrize(
    ("url", "shown", "name"),
    [
        (" S3://bucket/A b\n", "s3://bucket/A b", "A b"),
        (Path("s3://bucket"), "s3://bucket/", "bucket"),
        (Path("https://host/a%20b.tar?key=secret"), "https://host/a%20b.tar", "a b.tar"),
        ("HTTPS://me:secret@host:8/x/%2e%2e", "https://host:8/x/%2e%2e", "download"),
        ("hf://owner/model@refs/pr/1", "hf://owner/model@refs/pr/1", "model"),
        ("hf://datasets/owner/rows/a/b.csv", "hf://datasets/owner/rows/a/b.csv", "b.csv"),
        ("/mnt/a:b/corpus/", "/mnt/a:b/corpus", "corpus"),
    ],
)
def test_url_is_read_as_people_type_it(url, shown, name):
    source = source_of(url, None, Pins(None, [], "0"))
    assert (str(source), source.name) == (shown, name)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        *((url, r"give gang\.once_per_node a function") for url in ("gs://bucket/data", " ", None)),
        *((url, "Write hf://owner/model") for url in ("hf://gpt2", "hf://datasets/squad")),
        ("s3://", "names no bucket"),
        ("https://host:port/", "no valid host and port"),
    ],
)
def test_what_is_no_source_is_refused_with_what_to_write(url, message):
    with pytest.raises(GangError, match=message):
        source_of(url, None, Pins(None, [], "0"))


def test_object_of_several_ranges_becomes_a_file(download):
    body = os.urandom(9 << 20)
    assert download({"big": body, "big/other": b""}, "big").read_bytes() == body


@pytest.mark.parametrize("prefix", ["data", "data/"])
def test_prefix_becomes_a_folder(download, prefix):
    objects = {"data/a b+é": b"1", "data/x": b"", "data/x/y": b"2", "data/empty/": b"", "data2/z": b"3"}
    got = download(objects, prefix)
    assert tree(got) == {"a b+é": b"1", "x": False, "x/y": b"2", "empty": False}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["database"], "no object at s3://.*/data, and none below it"),
        (["data/x", "data/x/y"], "both a file and a folder"),
        (["data/x/y", "data/x//y"], "the same file as"),
        (["data/../y"], "has '..' in its path"),
    ],
)
def test_what_cannot_be_a_folder_is_refused_before_any_write(download, tmp_path, keys, message):
    with pytest.raises(GangError, match=message):
        download(dict.fromkeys(keys, b"1"), "data")
    assert list(tmp_path.iterdir()) == []


def test_missing_bucket_and_full_disk_are_explained(download, monkeypatch):
    with pytest.raises(GangError, match="there is no such bucket"):
        download({}, "data", bucket="absent")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1))
    with pytest.raises(GangError, match="Give the node a larger disk"):
        download({"data": b"12"}, "data")


def test_a_refusal_names_both_of_its_causes(endpoint, tmp_path):
    """S3 refuses a request to a requester-pays bucket just as one without the right."""
    client = patient_client(endpoint, Patience(0), lambda _: (403, "AccessDenied"))
    with pytest.raises(GangError, match=r"s3:GetObject.*requester-pays.*RequestPayer='requester'"):
        fetch("s3://paid/data/", tmp_path / "data", client)


def test_object_that_is_replaced_under_a_download_is_refused(endpoint, prefix, tmp_path):
    def replace_the_first_before_the_listing_is_repeated(request):
        if "list-type" in request.url and (tmp_path / "got").exists():
            connect(endpoint).put_object(Bucket=BUCKET, Key=f"{prefix}/a", Body=b"new")

    connect(endpoint).put_object(Bucket=BUCKET, Key=f"{prefix}/a", Body=b"old")
    client = patient_client(endpoint, Patience(0), replace_the_first_before_the_listing_is_repeated)
    with pytest.raises(GangError, match="changed while it was fetched"):
        fetch(f"s3://{BUCKET}/{prefix}", tmp_path / "got", client)


def test_gangs_download_waits_for_s3_and_keeps_nothing_of_one_that_gave_up(aws, tmp_path, monkeypatch):
    aws.client("s3").put_object(Bucket=account.BUCKET, Key="rows/a", Body=b"a")
    monkeypatch.setattr(
        internals,
        "s3_client",
        lambda *_, **__: ClientFactory(aws.endpoint).client("s3", aws.env["AWS_ACCESS_KEY_ID"], retries=0),
    )
    link, scratch = SimpleNamespace(preparing=nullcontext), {"path": str(tmp_path), "slot": "0"}
    node = Preparations(scratch, None, link, Framework(), {}, [f"{tmp_path}/checkpoints/1/train/gang"], "0")
    aws.faults.throttle("s3:GetObject", times=3)
    monkeypatch.setattr(checkpoint_places, "patience", Patience(0))
    with pytest.raises(OutageError):
        node.download(f"s3://{account.BUCKET}/rows/")
    monkeypatch.setattr(checkpoint_places, "patience", Patience(600))
    assert tree(node.download(f"s3://{account.BUCKET}/rows/")) == {"a": b"a"}


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared/empty").mkdir(parents=True)
    (tmp_path / "blob").write_text("rows")
    (tmp_path / "shared/.linked").symlink_to("../blob")
    return tmp_path / "shared"


def test_shared_path_is_copied_with_what_its_links_lead_to(shared, tmp_path):
    got = fetch(shared, tmp_path / "got")
    assert tree(got) == {".linked": b"rows", "empty": False} and not (got / ".linked").is_symlink()
    assert fetch(shared / ".linked", tmp_path / "file").read_text() == "rows"


def test_shared_path_that_is_not_whole_is_refused(shared, tmp_path, monkeypatch):
    for name, message in {"absent": "no such path.*mounted", "empty": "has no file.*mounted"}.items():
        with pytest.raises(GangError, match=message):
            fetch(shared / name, tmp_path / "got")
    monkeypatch.setattr(disk.shutil, "copymode", lambda *_: (tmp_path / "blob").write_text("more rows"))
    with pytest.raises(GangError, match="changed while it was copied"):
        fetch(shared, tmp_path / "got")
    (shared / "loop").symlink_to(".")
    with pytest.raises(GangError, match="leads to a folder that holds it"):
        fetch(shared, tmp_path / "got")


def test_node_that_gets_other_contents_fails_until_the_next_attempt(shared, tmp_path):
    first, second = (Pins(DirectoryStore(tmp_path / "pins"), [], job) for job in "01")
    for node in "ab":
        fetch(shared, tmp_path / node, pins=first)
    (tmp_path / "blob").write_text("ROWS")
    with pytest.raises(GangError, match="not what another node of this gang got"):
        fetch(shared, tmp_path / "c", pins=first)
    assert tree(fetch(shared, tmp_path / "d", pins=second))[".linked"] == b"ROWS"


@pytest.fixture
def serve(monkeypatch):
    """`answer(path, headers)` gives the status, headers and body. Returns the URL and the requests so far."""
    monkeypatch.setattr(web, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append((self.path, self.headers))
                status, headers, body = answer(self.path, self.headers)
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    if value is not None:
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        requests, server = [], stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}", requests

    with ExitStack() as stack:
        yield start


CUT = (200, {"Content-Length": 6, "ETag": '"1"'}, b"abc")
WHOLE = (200, {"ETag": '"2"'}, b"ABCDEF")


@pytest.mark.parametrize(
    ("replies", "expected", "ranges"),
    [
        ([(503, {}, b"busy"), (429, {}, b""), WHOLE], b"ABCDEF", 0),
        ([CUT, (206, {"Content-Range": "bytes 3-5/6", "ETag": '"1"'}, b"def")], b"abcdef", 1),
        ([CUT, WHOLE], b"ABCDEF", 1),
        ([CUT, (206, {"Content-Range": "bytes 3-5/6", "ETag": '"2"'}, b"DEF"), WHOLE], b"ABCDEF", 1),
        ([CUT, (206, {"Content-Range": "bytes 3-4/6", "ETag": '"1"'}, b"de"), WHOLE], b"ABCDEF", 1),
        ([(200, {"Content-Length": 6, "ETag": 'W/"1"'}, b"abc"), WHOLE], b"ABCDEF", 0),
    ],
)
def test_broken_transfer_ends_in_one_whole_version(serve, tmp_path, replies, expected, ranges):
    url, requests = serve(lambda *_: replies[len(requests) - 1])
    assert fetch(f"{url}/a b", tmp_path / "got").read_bytes() == expected
    assert [headers["Range"] for _, headers in requests if headers["Range"]] == ["bytes=3-"] * ranges


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (CUT, "connection ended before the file did, after 3 tries"),
        ((200, {"Content-Length": None, "Transfer-Encoding": "chunked"}, b"3\r\nabc\r\n"), "ended before"),
        ((200, {"Content-Length": None}, b"abc"), "does not say where the file ends"),
        ((200, {"Content-Length": 1 << 60}, b""), "larger disk"),
        ((404, {}, b"absent"), "answers 404"),
        ((302, {"Location": "ftp://127.0.0.1/x"}, b""), "redirects to ftp"),
    ],
)
def test_what_may_not_be_the_whole_file_is_refused_with_no_secret_shown(serve, tmp_path, reply, message):
    url = serve(lambda *_: reply)[0].replace("//", "//me:s3cret@") + "/file?signature=s3cret"
    with pytest.raises(GangError, match=message) as refusal:
        fetch(url, tmp_path / "got")
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))


def test_https_is_never_left_for_http():
    with pytest.raises(web.WebError, match="redirects to http:"):
        web.Client("https://host", None).http_request(web.urllib.request.Request("http://host/file"))


@pytest.fixture
def hub(serve, monkeypatch):
    """A private data set, whose listings come an entry a page, and whose large files lie on another host."""
    commits = {"c1": {"README.md": b"one", "data/a b.bin": b"large", "data/deep/c.txt": b"c"}}
    state = SimpleNamespace(main="c1", commits=commits, large=None)

    def describe(name, body):
        if name.endswith(".bin"):
            return {"oid": "of the pointer", "lfs": {"oid": hashlib.sha256(body).hexdigest()}}
        return {"oid": hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()}

    def answer(url, headers):
        path, query = unquote(urlsplit(url).path), urlsplit(url).query
        if path.startswith("/datasets/old/name/"):
            return 307, {"Location": url.replace("old/name", "owner/rows")}, b""
        if headers["Authorization"] != "Bearer s3cret":
            return 401, {}, b""
        verb, commit, name = re.search(r"/(revision|tree|resolve)/([^/]+)/?(.*)", path).groups()
        if verb == "revision":
            return 200, {}, json.dumps({"sha": state.main if commit == "main" else commit}).encode()
        if verb == "resolve" and name.endswith(".bin"):
            return 302, {"Location": f"{store}/{commit}"}, b""
        if verb == "resolve":
            return 200, {}, commits[commit][name]
        entries = {
            str(folder): {"type": "directory"}
            for each in commits[commit]
            for folder in Path(each).parents[:-1]
        } | {
            each: {"type": "file", "size": len(body)} | describe(each, body)
            for each, body in commits[commit].items()
        }
        depth = None if "recursive=true" in query else 1
        listed = [
            {"path": each} | entry
            for each, entry in entries.items()
            if Path(name) in Path(each).parents[:depth]
        ]
        page = query.count("next")
        more = (
            {"Link": f'<{endpoint}{url}{"&" if query else "?"}next>; rel="next"'}
            if listed[page + 1 :]
            else {}
        )
        return 200, more, json.dumps(listed[page : page + 1]).encode()

    store, state.elsewhere = serve(
        lambda path, _: (200, {}, state.large or commits[path[1:]]["data/a b.bin"])
    )
    endpoint, _ = serve(answer)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_TOKEN", "s3cret\n")
    return state


def test_repository_or_a_part_comes_with_a_token_that_only_the_hub_sees(hub, tmp_path):
    whole = tree(fetch("hf://datasets/old/name", tmp_path / "whole"))
    assert whole == hub.commits["c1"] | {"data": False, "data/deep": False}
    assert tree(fetch("hf://datasets/owner/rows@c1/data/", tmp_path / "part")) == tree(
        tmp_path / "whole/data"
    )
    assert fetch("hf://datasets/owner/rows/data/a b.bin", tmp_path / "file").read_bytes() == b"large"
    assert [headers["Authorization"] for _, headers in hub.elsewhere] == [None] * 3


def test_branch_means_one_commit_for_every_node_and_in_a_resumed_run(hub, tmp_path):
    def read(name, run, *earlier):
        own, *earlier = (DirectoryStore(tmp_path / each) for each in (run, *earlier))
        return fetch(
            f"hf://datasets/owner/rows/{name}", tmp_path / "got", pins=Pins(own, earlier, "0")
        ).read_text()

    assert read("README.md", "first") == "one"
    hub.main, hub.commits["c2"] = "c2", {"README.md": b"two"}
    assert read("data/deep/c.txt", "first") == "c"
    assert [read("README.md", "resumed", "first"), read("README.md", "new")] == ["one", "two"]


def test_what_the_hub_does_not_give_whole_is_refused(hub, tmp_path, monkeypatch):
    def refusal(path=""):
        with pytest.raises(GangError) as error:
            fetch(f"hf://datasets/owner/rows{path}", tmp_path / "got")
        return str(error.value)

    hub.large = b"other"
    assert "data/a b.bin came with other contents" in refusal()
    assert "commit c1 has no such file" in refusal("/absent")
    hub.commits["c1"]["data/../../outside"] = b""
    assert "outside the repository" in refusal()
    monkeypatch.setenv("HF_TOKEN", "s3\ncret")
    assert "odd character" in refusal() and "cret" not in refusal()
    monkeypatch.setenv("HF_TOKEN", "expired")
    assert "answers 401" in refusal() and "HF_TOKEN" in refusal()
