"""When writing counts as settled: real files, and a clock that the test moves."""

import pytest

from metaflow_extensions.multinode.storage.folders.watch import BULK_BYTES, Watch

SETTLE, PATIENCE = 5, 60


@pytest.fixture
def watch(tmp_path):
    clock = [0]
    watch = Watch(tmp_path, SETTLE, PATIENCE, lambda: clock[0])

    def settles_within(seconds, each_second=lambda second: None):
        for _ in range(seconds):
            clock[0] += 1
            each_second(clock[0])
            watch.look()
            if watch.is_settled:
                return True
        return False

    watch.settles_within = settles_within
    yield watch
    watch.close()


def test_files_that_keep_coming_are_waited_for_however_long_it_takes(watch, tmp_path):
    def write_a_shard(second):
        if second % (SETTLE - 1) == 1:
            (tmp_path / f"shard-{second}").write_text("weights")

    assert not watch.settles_within(3 * PATIENCE, write_a_shard)
    assert watch.settles_within(SETTLE)


def test_large_file_is_waited_for_while_it_grows(watch, tmp_path):
    with (tmp_path / "model.bin").open("wb") as file:
        assert not watch.settles_within(3 * PATIENCE, lambda second: file.truncate(second * BULK_BYTES))
    assert watch.settles_within(SETTLE + 1) and not watch.left_out


@pytest.mark.parametrize("name", ["train.log", "log.txt", "metrics.csv", "events.out.tfevents.17.host.0"])
def test_log_by_its_name_delays_nothing(watch, tmp_path, name):
    with (tmp_path / name).open("w") as file:
        assert watch.settles_within(1, lambda second: print(second, file=file, flush=True))
        assert watch.log_version and not watch.left_out


@pytest.mark.parametrize("stays_open", [True, False])
def test_text_that_is_appended_to_is_a_log(watch, tmp_path, stays_open):
    def append(second):
        with (tmp_path / "scores.txt").open("a") as file:
            print(second, file=file)

    with (tmp_path / "scores.txt").open("a" if stays_open else "x") as file:
        if not stays_open:
            file.close()
        assert watch.settles_within(SETTLE + 2, append)
        assert watch.is_log("scores.txt")


@pytest.mark.parametrize("stays_open", [True, False])
def test_other_file_that_never_rests_is_left_out_until_it_does(watch, tmp_path, stays_open):
    def rewrite(second):
        (tmp_path / "status.json").write_text("x" * second)

    with (tmp_path / ("status.json" if stays_open else "other")).open("w") as file:
        if not stays_open:
            file.close()
        assert not watch.settles_within(PATIENCE, (lambda _: None) if stays_open else rewrite)
        assert watch.settles_within(SETTLE, (lambda _: None) if stays_open else rewrite)
        assert watch.left_out == {"status.json"}
    version = watch.version
    for _ in range(SETTLE + 1):
        watch.settles_within(1)
    assert not watch.left_out and watch.version > version
