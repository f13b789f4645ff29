"""The way of `gang.log`'s numbers from the ranks to `read_metrics`."""

import asyncio
import json
import math
import os

import pytest
from gang.played import BAD_ROW, play, training

from metaflow_extensions.multinode.gang.control import messages as m
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.metrics import logbook
from metaflow_extensions.multinode.gang.metrics.figures import Figures


def logged(rank, **curves):
    return logbook.Speakers().choose([(rank, curves)])


def read(stored):
    return logbook.combine((key, json.loads(stored[key])) for key in sorted(stored))


def test_numbers_arrive_exactly_and_a_torn_line_waits():
    async def run():
        tap, pen = os.pipe()
        tap, figures = logbook.Tap(tap), Figures(False, logbook.Pen(pen))
        figures.log(None, {"loss": 1 / 3, "note": "text", "nothing": None})
        figures.log(None, {"loss": math.inf, "a\nb": True})
        os.write(pen, b'[3, {"loss": 1')
        first = tap.take()
        os.write(pen, b"2}]\n")
        os.close(pen)
        return first, tap.take(), tap.take()

    first = {"loss": [(1, 1 / 3), (2, math.inf)], "a\nb": [(2, 1.0)]}
    assert asyncio.run(run()) == (first, {"loss": [(3, 12)]}, {})


def test_long_curve_is_stored_in_bounded_segments_in_spite_of_errors():
    archive, stored, puts = logbook.Archive(), {}, []

    def put(key, content):
        puts.append(len(content))
        if len(puts) % 7 == 0:
            raise OSError
        stored[key] = content

    archive.begin_round(0, 0)
    for start in range(0, 20_000, 100):
        archive.take(logged(0, loss=[(step, step / 7) for step in range(start, start + 100)]))
        while archive.has_news:
            try:
                archive.store(put)
            except OSError:
                continue
    assert read(stored) == {"loss": [(step, step / 7) for step in range(20_000)]}
    assert len(stored) == 20_000 / logbook.SEGMENT_POINTS and max(puts) < 60_000


def test_each_name_is_the_lowest_ranks_and_a_restart_replaces_its_steps():
    async def script(gang):
        await training(gang)
        first, second = gang.nodes
        second.send(m.Progress([], None, 0, logged(1, loss=[(0, 9), (1, 9)], own=[(1, 5)])))
        second.send(m.StoreLogged())
        assert await second.receive() == m.LoggedStored()
        assert read(gang.board.metrics) == {"loss": [(0, 9), (1, 9)], "own": [(1, 5)]}
        first.send(m.Progress([], None, 0, logged(0, loss=[(1, 1), (2, 7), (2, 2), (3, 3)])))
        first.send(m.StoreLogged())
        await first.receive()
        second.send(m.Progress([], None, 0, logged(1, loss=[(4, 9)])))
        assert await second.receive() == m.Outspoken({"loss": 0})
        await gang.fail_round(BAD_ROW)
        await gang.start_round()
        first.send(m.Progress([], None, 0, logged(0, loss=[(3, 30), (4, 40)])))
        await gang.fail_round(BAD_ROW)
        await gang.failed()
        return read(gang.board.metrics)

    assert play(script, max_restarts=1) == {"loss": [(1, 1), (2, 2), (3, 30), (4, 40)], "own": [(1, 5)]}


def test_newer_format_is_refused():
    with pytest.raises(GangError, match="Upgrade"):
        logbook.combine([("0-0-0.json", {"version": logbook.VERSION + 1})])
