"""How much is fetched before it is needed: by a resume, by steady reading, and by a whole process."""

import random
import threading
from itertools import islice
from weakref import WeakSet

import pytest

import resumable_streams as rs
from resumable_streams.sources.files.slicing import SLICES_A_WINDOW
from resumable_streams.storage.file import FIRST_READ, PROCESS_BUDGET, File, ReadAhead
from resumable_streams.storage.ranges import Ranges
from resumable_streams.storage.settings import Shard, Store
from tests.support.data import ids, load, text_rows, write_shards


@pytest.fixture(autouse=True)
def no_other_readers(monkeypatch):
    monkeypatch.setattr("resumable_streams.storage.file._reading", WeakSet())


def asked_ahead(server, readers, used, ranges=1):
    """The bytes that have been fetched and not used, once each of `ranges` of each reader has used `used`."""
    size = 40 << 20
    with open(server.root / "a", "wb") as file:
        file.truncate(size * ranges)
    files = [File(Shard("a", size * ranges, f"{server.address}/a"), Store(), ReadAhead()) for _ in range(readers)]
    streams = []
    for file in files:
        file.read_ahead.blocks, file.read_ahead.consumed = 100, 100 << 20  # as after long reading
        streams += [Ranges(file, [(size * n, size * (n + 1))], 1 / ranges) for n in range(ranges)]
    for stream in streams:
        assert len(stream.read(used)) == used
    return sum(stream._asked for stream in streams)


def test_one_reader_keeps_enough_ahead_for_50_ms_at_300_mb_a_second(server):
    assert asked_ahead(server, 1, 1000) >= 15e6


def test_many_readers_share_one_budget(server):
    assert PROCESS_BUDGET / 2 < asked_ahead(server, 32, 1000) <= 1.5 * PROCESS_BUDGET


def test_the_columns_of_a_file_share_its_read_ahead(server):
    assert asked_ahead(server, 1, 1000, ranges=20) <= (16 << 20) + 20 * FIRST_READ


def test_64_lanes_run_fewer_than_64_threads(server):
    stream = rs.resumable(load(server.urls(write_shards(server.root, "txt", [4] * 64))), lanes=64)
    answer, counts = server.answer, []

    def counting(request):
        counts.append(sum(thread.name == "resumable_streams" for thread in threading.enumerate()))
        return answer(request)

    server.latency, server.answer = 0.05, counting
    assert sorted(ids(stream)) == list(range(256)) and 1 < max(counts) < 60


@pytest.mark.parametrize(("slice_bytes", "requests"), [(0, 3 * 3), (None, 3 + 1.5 * SLICES_A_WINDOW)])
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_resume_asks_for_each_files_part_of_the_window_at_once(server, kind, slice_bytes, requests):
    window, length = 3000, 1600

    def rows(count, start):
        return text_rows(count, length, start)

    paths = write_shards(server.root, kind, [3000] * 3, rows=rows, group=500)
    local, remote = (
        rs.resumable(load(files)).shuffle(0, None, window, 3, slice_bytes=slice_bytes)
        for files in (paths, server.urls(paths))
    )
    rest = iter(local)
    list(islice(rest, window + 10))
    remote.load_state_dict(local.state_dict())
    server.settle(), server.reset()
    resumed = iter(remote)
    assert next(resumed) == next(rest)
    assert server.settle() <= 1.5 * window * length and len(server.requests) <= requests
    assert ids(resumed) == ids(rest)


def test_ranges_give_the_same_bytes_however_they_are_peeked_at_and_held(server):
    rng = random.Random(0)
    (server.root / "a").write_bytes(data := rng.randbytes(2 << 20))
    for url in (str(server.root / "a"), f"{server.address}/a") * 5:
        file, edges = File(Shard("a", len(data), url), Store()), sorted(rng.sample(range(len(data)), 8))
        spans = list(zip(edges[::2], edges[1::2]))
        file.hold((start, start + rng.randrange(300_000)) for start in rng.sample(edges, 4))
        stream, expected = Ranges(file, spans), b"".join(data[start:stop] for start, stop in spans)
        while expected:
            peeked, used = (rng.randrange(1, 10 ** rng.randint(1, 6)) for _ in range(2))
            assert stream.peek(peeked) == expected[:peeked] and stream.read(used) == expected[:used]
            expected = expected[used:]
        assert stream.peek(1) == stream.read(1) == b""
