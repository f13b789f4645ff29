import asyncio
import contextlib
import json
import random
import socket

import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.gang.control.messages import Gathered, Stop
from metaflow_extensions.multinode.gang.control.wire import (
    Channel,
    ProtocolError,
    Signer,
    serialise,
)

KEY = b"k" * 32


def everything_said(port, data):
    with socket.create_connection(("127.0.0.1", port)) as stranger, contextlib.suppress(ConnectionError):
        stranger.sendall(data)
        stranger.shutdown(socket.SHUT_WR)
        return stranger.makefile("rb").read()
    return b""


async def check_in_as_another_gangs_node(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        await Channel.open(reader, writer, "another gang's secret", accepting=False, silence_limit=20)


def test_strangers_change_nothing_and_learn_nothing(local):
    body = "print('UP')\nwait_for_file('go-on')\nreport([gang.restart_count, dict(os.environ), sys.argv])"
    run = local.start(gang_flow(local, body, max_restarts=1), "run")
    run.wait_for("UP", 2)
    (record,) = local.folder.glob(".metaflow/**/*invitation*.json")
    port, secret, _ = json.loads(record.read_text())["value"].values()
    chance = random.Random(0)
    with socket.create_connection(("127.0.0.1", port)):  # says nothing, and stays
        for data in (
            b"",
            b"GET / HTTP/1.1\r\n\r\n" * 10,
            chance.randbytes(100_000),
            chance.randbytes(64) + bytes(5_000_000),
            Signer(KEY).signed(serialise(Stop())) * 3,
        ):
            assert len(everything_said(port, data)) <= 32  # one random number
        with pytest.raises((EOFError, ConnectionError)):
            asyncio.run(check_in_as_another_gangs_node(port))
        (local.folder / "go-on").touch()
        run.finish()
    assert [report[0] for report in run.reports()] == [0, 0]
    assert secret not in run.raw and "Traceback" not in run.raw


def random_value(chance, depth=0):
    simple = [
        None,
        True,
        chance.randrange(-(2**70), 2**70),
        chance.random(),
        "".join(map(chr, chance.sample(range(0xD7FF), 5))),
    ]
    if depth == 3 or chance.random() < 0.5:
        return chance.choice(simple)
    members = [random_value(chance, depth + 1) for _ in range(chance.randrange(4))]
    return chance.choice([members, {str(i): member for i, member in enumerate(members)}])


def test_any_messages_come_back_as_sent():
    chance, sender, receiver = random.Random(1), Signer(KEY), Signer(KEY)
    for _ in range(500):
        value = random_value(chance)
        signed = sender.signed(serialise(Gathered("x", [value])))
        assert signed.index(b"\n") == len(signed) - 1
        assert receiver.verified(signed) == Gathered("x", [value])


def test_no_changed_line_is_accepted():
    chance = random.Random(2)
    for _ in range(2000):
        line = bytearray(Signer(KEY).signed(serialise(Gathered("x", [random_value(chance)]))))
        line[chance.randrange(len(line))] ^= 1 << chance.randrange(8)
        with pytest.raises(ProtocolError):
            Signer(KEY).verified(bytes(line))


def test_line_cannot_be_replayed():
    line, receiver = Signer(KEY).signed(serialise(Stop())), Signer(KEY)
    receiver.verified(line)
    with pytest.raises(ProtocolError, match="signature"):
        receiver.verified(line)


def test_line_that_is_no_message_is_an_error_of_the_protocol():
    with pytest.raises(ProtocolError, match="could not be read"):
        Signer(KEY).verified(Signer(KEY).signed(b'["messages.Start",{}]\n'))
