"""Both stores against one contract, with S3 played by moto on loopback."""

import io
import os
from types import SimpleNamespace

import pytest
import torch
from boto3.s3 import transfer
from botocore.exceptions import ClientError
from storage.moto_s3 import BUCKET, connect
from torch import nn
from training.ranks import assert_same, run_ranks

from metaflow_extensions.multinode.training.checkpoint import (
    Checkpoints,
    DirectoryStore,
    S3Store,
    load_checkpoint,
)
from metaflow_extensions.multinode.training.parallel import full_state_dict, shard


@pytest.fixture
def s3(endpoint, prefix):
    return S3Store(lambda: connect(endpoint), BUCKET, prefix)


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else DirectoryStore(tmp_path / "new")


def read(store, key, *span):
    buffer = io.BytesIO()
    store.get(key, buffer, *span)
    return buffer.getvalue()


def test_uploads_keep_the_clients_endpoint_where_boto3_prefers_awscrt(s3, endpoint, monkeypatch):
    handed_over = []
    as_on_p4d = {
        "HAS_CRT": True,
        "awscrt": SimpleNamespace(
            __version__="1.0.0", s3=SimpleNamespace(is_optimized_for_system=lambda: True)
        ),
        # Returns None, on which boto3 goes on without awscrt.
        "create_crt_transfer_manager": lambda client, config: handed_over.append(client),
    }
    for name, value in as_on_p4d.items():
        monkeypatch.setattr(transfer, name, value, raising=False)
    s3.put("key", io.BytesIO(b"data"))
    assert handed_over == [] and read(s3, "key") == b"data"
    connect(endpoint).upload_fileobj(io.BytesIO(), BUCKET, "with-the-defaults")
    assert len(handed_over) == 1


def test_put_get_list_delete(store):
    assert store.list() == []
    for key in "a/1", "a/2", "ab/1":
        store.put(key, io.BytesIO(b"0123456789"))
    store.put("empty", io.BytesIO())
    spans = [(), (3,), (0, 2), (3, 4), (3, 0), (8, 5), (10, 2)]
    parts = [b"0123456789", b"3456789", b"01", b"3456", b"", b"89", b""]
    assert [read(store, "a/1", *span) for span in spans] == parts
    assert read(store, "empty") == b""
    store.delete("a/1")
    assert store.list() == ["a/2", "ab/1", "empty"]
    for key in "a/", "a/", "a/1":
        store.delete(key)
    assert store.list() == ["ab/1", "empty"]
    with pytest.raises(FileNotFoundError):
        read(store, "a/1")


def test_names_do_not_reach_into_folders(store):
    assert not store.names()
    for key in "a/1", "a/b/2", "a/b/3", "ab", "c":
        store.put(key, io.BytesIO())
    expected = {"": ["a/", "ab", "c"], "a": ["a/", "ab"], "a/": ["a/1", "a/b/"], "x/": []}
    assert {prefix: store.names(prefix) for prefix in expected} == expected


def test_a_failed_put_leaves_the_old_blob(store):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() >= 8 << 20:
                raise OSError("broken source")
            return super().read(size)

    store.put("key", io.BytesIO(b"old"))
    with pytest.raises(OSError, match="broken source"):
        store.put("key", Failing(bytes(17 << 20)))
    assert (store.list(), read(store, "key")) == (["key"], b"old")


def test_a_gang_does_not_see_one_whose_prefix_is_longer(s3, endpoint, prefix):
    S3Store(lambda: connect(endpoint), BUCKET, prefix + "0").put("key", io.BytesIO(b"x"))
    assert s3.list() == []


def test_deleting_a_folder_aborts_its_unfinished_uploads(s3, endpoint, prefix):
    client = connect(endpoint)
    for key in "dead/data", "live/data":
        client.create_multipart_upload(Bucket=BUCKET, Key=f"{prefix}/{key}")
    s3.delete("dead/")
    uploads = client.list_multipart_uploads(Bucket=BUCKET, Prefix=prefix)["Uploads"]
    assert [upload["Key"] for upload in uploads] == [f"{prefix}/live/data"]


def test_deleting_needs_no_right_to_list_uploads(s3, endpoint, monkeypatch):
    def refuse(**_):
        raise ClientError({"Error": {"Code": "AccessDenied"}}, "ListMultipartUploads")

    s3.put("old/data", io.BytesIO(b"x"))
    monkeypatch.setattr(connect(endpoint), "list_multipart_uploads", refuse)
    s3.delete("old/")
    assert s3.list() == []


def test_deleting_needs_no_more_than_an_old_store_has(s3, endpoint, monkeypatch):
    def refuse(**_):
        raise ClientError({"Error": {"Code": "NotImplemented"}}, "")

    for key in "old/a", "old/b", "new/a":
        s3.put(key, io.BytesIO(b"x"))
    for operation in "delete_objects", "list_multipart_uploads":
        monkeypatch.setattr(connect(endpoint), operation, refuse)
    s3.delete("old/")
    assert s3.list() == ["new/a"]


def test_a_broken_download_carries_on_but_not_for_ever(s3, endpoint, monkeypatch):
    s3.put("key", io.BytesIO(b"0123456789"))
    get_object = connect(endpoint).get_object

    class Breaking(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise ConnectionResetError
            return super().read(2)

    def breaking(**request):
        return {"Body": Breaking(get_object(**request)["Body"].read())}

    monkeypatch.setattr(connect(endpoint), "get_object", breaking)
    assert read(s3, "key", 1, 6) == b"123456"
    with pytest.raises(ConnectionResetError):
        read(s3, "key")


def build_large(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(1024, 2501), nn.Linear(2501, 1024))


def save_to_s3(topology, endpoint, prefix):
    store = S3Store(lambda: connect(endpoint), BUCKET, prefix, {"ServerSideEncryption": "AES256"})
    checkpoints = Checkpoints(topology, store, keep=1)
    checkpoints.save(step=1)
    checkpoints.save(model=shard(topology, build_large(0)), step=2, background=True)
    model = shard(topology, build_large(1))
    values = checkpoints.restore(model=model)
    assert_same(full_state_dict(topology, model), dict(build_large(0).state_dict()))
    return values


def test_a_sharded_checkpoint_in_s3(s3, endpoint, prefix):
    assert run_ranks(save_to_s3, endpoint, prefix) == [{"step": 2}] * 2
    manifest, data, *others = s3.list()
    assert all(key.startswith("00000002-") for key in (manifest, *others))
    head = connect(endpoint).head_object(Bucket=BUCKET, Key=f"{prefix}/{data}")
    assert head["ServerSideEncryption"] == "AES256"
    assert head["ETag"].endswith('-2"'), "the upload should have had two parts"
    model = build_large(2)
    load_checkpoint(s3, model=model)
    assert_same(model.state_dict(), build_large(0).state_dict())


def test_append_extends_a_blob_and_makes_none(store):
    first = os.urandom(5 << 20)
    store.put("log", io.BytesIO(first))
    store.append("log", len(first), [first, b"second"])
    store.append("log", 2 * len(first) + 6, [b"third"])
    assert read(store, "log") == 2 * first + b"secondthird"
    with pytest.raises((OSError, ClientError)):
        store.append("absent", len(first), [b"more"])
    assert store.list() == ["log"]
