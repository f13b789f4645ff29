"""What a node's requests, and its saves, do while S3 does not answer."""

import io
import itertools
import os
import threading
import time
from pathlib import Path

import pytest
from botocore.exceptions import ClientError, ConnectionClosedError, EndpointConnectionError, ReadTimeoutError
from storage.moto_s3 import BUCKET, connect, patient_client
from training.ranks import alone, run_ranks

from metaflow_extensions.multinode import internals
from metaflow_extensions.multinode.gang.errors import GangError, OutageError
from metaflow_extensions.multinode.storage import outages
from metaflow_extensions.multinode.storage.checkpoints import layout
from metaflow_extensions.multinode.storage.outages import Patience
from metaflow_extensions.multinode.storage.s3 import S3Store
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, background

SLOW_DOWN = 503, "SlowDown"
FOR_EVER = 3600


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(outages, "LONGEST_PAUSE", 0.002)
    monkeypatch.setattr(background, "GIVE_WAY_AFTER", 0)


def store_with(endpoint, prefix, patience, fault):
    return S3Store(lambda: patient_client(endpoint, patience, fault), BUCKET, prefix)


def first(times, trouble):
    requests = itertools.count()

    def fault(_):
        if next(requests) < times:
            if isinstance(trouble, Exception):
                raise trouble
            return trouble

    return fault


def read(store, key):
    store.get(key, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "trouble",
    [
        SLOW_DOWN,
        (500, "InternalError"),
        (502, ""),
        (429, "TooManyRequests"),
        (400, "RequestTimeout"),
        EndpointConnectionError(endpoint_url=""),
        ConnectionClosedError(endpoint_url=""),
        ReadTimeoutError(endpoint_url=""),
    ],
    ids=repr,
)
def test_a_request_is_sent_until_it_is_answered(endpoint, prefix, trouble):
    store = store_with(endpoint, prefix, Patience(FOR_EVER), first(15, trouble))
    store.put("key", io.BytesIO(b"data"))
    assert read(store, "key") == b"data"


@pytest.mark.parametrize("refusal", [(403, "AccessDenied"), (404, "NoSuchBucket"), (501, "NotImplemented")])
def test_a_refusal_is_an_answer(endpoint, prefix, refusal):
    with pytest.raises(ClientError, match=refusal[1]):
        store_with(endpoint, prefix, Patience(FOR_EVER), first(1, refusal)).list()


def test_an_upload_keeps_the_parts_that_got_through(endpoint, prefix):
    data, sent, fault = os.urandom(9 << 20), [], first(3, SLOW_DOWN)

    def second_part_fails(request):
        sent.append(request.url)
        return "partNumber=2" in request.url and fault(request)

    (store := store_with(endpoint, prefix, Patience(FOR_EVER), second_part_fails)).put(
        "key", io.BytesIO(data)
    )
    assert sum("partNumber=1" in url for url in sent) == 1
    assert read(store, "key") == data


def test_the_wait_and_its_end_are_told_once(endpoint, prefix, monkeypatch):
    monkeypatch.setattr(outages, "TELL_AFTER", 0)
    said = []
    patience = Patience(FOR_EVER, said.append, remark=lambda: "All is stored.")
    store_with(endpoint, prefix, patience, first(5, SLOW_DOWN)).list()
    waits, ends = said
    assert waits.endswith("(SlowDown). What needs it waits, for up to 1 h 0 min. All is stored.")
    assert ends.startswith("The datastore answers again")


def test_a_write_that_has_waited_asks_whether_the_gang_has_moved_on(endpoint, prefix):
    def fence():
        raise GangError("given up")

    def store():
        return store_with(endpoint, prefix, Patience(FOR_EVER, fence=fence), first(1, SLOW_DOWN))

    store().create("proposal", b"mine")
    for write in lambda: store().put("manifest", io.BytesIO()), lambda: store().delete("proposal"):
        with pytest.raises(GangError, match="given up"):
            write()
    assert store().list() == ["proposal"]


def test_metaflows_own_requests_wait_and_give_up_in_the_same_way(endpoint, prefix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def datastore(patience, fault):
        opened = internals.open_datastore("Flow", "s3", f"s3://{BUCKET}/{prefix}")
        internals.replace_s3_client(opened, lambda: patient_client(endpoint, patience, fault), GangError)
        return opened

    blobs = [bytes([number]) for number in range(12)]
    stored = datastore(Patience(FOR_EVER), first(30, SLOW_DOWN)).save_data(blobs, len_hint=len(blobs))
    assert len(S3Store(lambda: connect(endpoint), BUCKET, prefix).list()) == len(stored) == 12
    spent = []
    with pytest.raises(OutageError, match=r"did not answer for \d+ s \(SlowDown\)") as raised:
        internals.put_json(datastore(Patience(0, on_spent=spent.append), lambda _: SLOW_DOWN), "record", 1)
    assert spent == [raised.value]


def save_through_an_outage(topology, endpoint, prefix, marks, blocked):
    """Only the requests that name `blocked` fail, so some ranks have finished their part."""
    outages.LONGEST_PAUSE, background.GIVE_WAY_AFTER = 0.01, 0
    marks, patience = Path(marks), Patience(FOR_EVER)

    def fault(request):
        if blocked in request.url and not (marks / "over").exists():
            return SLOW_DOWN

    store = store_with(endpoint, prefix, patience, fault)
    checkpoints = Checkpoints(topology, store, patience=patience)
    for step in range(4):
        checkpoints.save(step=step, rank=topology.rank, background=True)
    (marks / f"saved-{topology.rank}").touch()
    while len(list(marks.glob("saved-*"))) < topology.world_size:
        time.sleep(0.01)
    (marks / "over").touch()
    return checkpoints.restore(), len(layout.complete(store))


@pytest.mark.parametrize("blocked", ["started", "rank-00000", "rank-00001", "manifest"])
def test_a_newer_background_save_replaces_one_that_waits(endpoint, prefix, tmp_path, blocked):
    results = run_ranks(save_through_an_outage, endpoint, prefix, tmp_path, blocked)
    assert results == [({"step": 3, "rank": rank}, 1) for rank in range(2)]


@pytest.mark.parametrize("newer", [(("best",), {"step": 2}), ((), {"score": 2})], ids=["tag", "names"])
def test_a_save_of_other_things_replaces_none(endpoint, prefix, newer):
    patience = Patience(FOR_EVER)
    checkpoints = Checkpoints(
        alone(), store_with(endpoint, prefix, patience, first(100, SLOW_DOWN)), patience=patience
    )
    checkpoints.save(step=1, background=True)
    checkpoints.save(*newer[0], **newer[1], background=True)
    assert checkpoints.restore()["step"] == 1


def test_a_save_gives_way_while_its_snapshot_waits(endpoint, prefix, caplog):
    patience, is_down, is_over = Patience(FOR_EVER), threading.Event(), threading.Event()
    store = store_with(endpoint, prefix, patience, lambda _: is_down.is_set() and SLOW_DOWN)

    def snapshot():
        if not is_over.is_set():
            is_down.set()
            is_over.wait()

    checkpoints = Checkpoints(alone(), store, patience=patience, alongside=lambda: snapshot)
    for step in 1, 2:
        checkpoints.save(step=step, background=True)
    is_over.set()
    is_down.clear()
    assert (checkpoints.restore(), len(layout.complete(store))) == ({"step": 2}, 1)
    assert "gives way to a newer one. This round has stored none" in caplog.text


def test_saves_that_keep_replacing_each_other_reach_the_limit(endpoint, prefix):
    patience = Patience(0.2)
    store = store_with(endpoint, prefix, patience, lambda request: request.method == "PUT" and SLOW_DOWN)
    checkpoints = Checkpoints(alone(), store, patience=patience)
    with pytest.raises(OutageError, match=r"^the datastore did not answer"):
        for step in itertools.count():
            checkpoints.save(step=step, background=True)
