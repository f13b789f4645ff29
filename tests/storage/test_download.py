import os
import shutil
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from storage.moto_s3 import patient_client

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.storage.download import fetch, parse_url
from metaflow_extensions.multinode.storage.outages import Patience


@pytest.fixture
def download(aws, tmp_path):
    """Puts objects into a new bucket, and fetches one key of it."""
    client, bucket = aws.client("s3"), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)

    def run(objects, key, bucket=bucket):
        for name, body in objects.items():
            client.put_object(Bucket=bucket, Key=name, Body=body)
        fetch(client, bucket, key, tmp_path / "got")
        return tmp_path / "got"

    return run


@pytest.mark.parametrize("url", ["s3://bucket/A b", " S3://bucket/A b\n", Path("s3://bucket/A b")])
def test_url_is_read_as_people_type_it(url):
    assert parse_url(url) == ("bucket", "A b")


def test_other_url_is_pointed_to_once_per_node():
    with pytest.raises(GangError, match=r"give gang\.once_per_node a function"):
        parse_url("/data/corpus")


def test_object_of_several_ranges_becomes_a_file(download):
    body = os.urandom(9 << 20)
    assert download({"big": body, "big/other": b""}, "big").read_bytes() == body


@pytest.mark.parametrize("prefix", ["data", "data/"])
def test_prefix_becomes_a_folder(download, prefix):
    objects = {"data/a b+é": b"1", "data/x": b"", "data/x/y": b"2", "data/empty/": b"", "data2/z": b"3"}
    got = download(objects, prefix)
    found = {str(path.relative_to(got)): path.is_file() and path.read_bytes() for path in got.rglob("*")}
    assert found == {"a b+é": b"1", "x": False, "x/y": b"2", "empty": False}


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
        fetch(client, "paid", "data/", tmp_path / "data")
