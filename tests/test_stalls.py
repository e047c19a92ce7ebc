"""A lane that gives nothing is named in the log. Each test stays stuck until that line is there."""

import logging
import time

import pytest

import resumable_streams as rs
from resumable_streams.core import stalls, watchdog
from tests.support.data import flat, ids, load, write_shards


class Log:
    """A file, so that forked workers write to it too."""

    def __init__(self, path):
        self.path = path

    def has(self, text):
        return text in self.path.read_text()

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while not self.has(text):
            assert time.monotonic() < deadline, self.path.read_text()
            time.sleep(0.01)


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.02)
    handler, logger = logging.FileHandler(tmp_path / "log"), logging.getLogger("resumable_streams")
    logger.addHandler(handler)
    yield Log(tmp_path / "log")
    logger.removeHandler(handler)
    handler.close()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_that_hangs_in_one_source_of_a_mix(tmp_path, log, workers):
    web, code = write_shards(tmp_path / "web", "csv", [4, 4]), write_shards(tmp_path / "code", "csv", [4, 4], start=8)

    def clean(row):
        if row["id"] == 13:
            log.wait_for(f's. It is in the stage "map clean" of the source "code", and last read {code[1]}.\n')
        return row

    sources = {"web": load(web), "code": load(code).map(clean)}
    stream = rs.mix(sources, {"web": 1, "code": 1}, max_epochs=1, lanes=2)
    with rs.ResumableLoader(stream, 2, workers, ids, multiprocessing_context="fork") as loader:
        assert sorted(flat(loader)) == list(range(16))
    (line, *_) = [line for line in log.path.read_text().splitlines() if code[1] in line]
    assert log.has(f"Lane {line.split()[1]} gives rows again")


def test_a_server_that_is_silent_for_a_bare_stream(server, log):
    urls = server.urls(write_shards(server.root, "jsonl", [5, 5, 5]))
    rows = iter(rs.resumable(load(urls)))
    first = next(rows)
    server.latency = 1.5  # the watchdog may still be in a tick of its usual length
    assert ids([first, *rows]) == list(range(15))
    assert log.has("Lane 0 has given no row for") and log.has(f"It is reading {urls[2]}.\n")


def test_a_filter_that_drops_everything_is_named_although_the_source_runs(log):
    class Slow:
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            time.sleep(0.0005)
            return {"id": index}

    def is_wanted(row):
        return log.has('It is reading indexed data. Rows reach the stage "filter is_wanted", which has passed none on.')

    assert next(iter(rs.resumable(Slow()).filter(is_wanted)))["id"] > 0


def test_a_pause_of_the_training_is_no_stall(tmp_path, log, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 1.0)
    for row in rs.resumable(load(write_shards(tmp_path, "jsonl", [2, 2]))):
        time.sleep(2.2 * (row["id"] == 1))
    assert not log.has("Lane")


def test_a_timeout_names_the_lanes_that_owe_rows(tmp_path):
    dataset = load(write_shards(tmp_path, "csv", [4])).map(lambda row: time.sleep(60))
    with (
        rs.ResumableLoader(dataset, 2, 1, timeout=0.3) as loader,
        pytest.raises(RuntimeError, match=r"lanes \[0\] owed"),
    ):
        next(iter(loader))
