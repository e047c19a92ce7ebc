"""`rs.Cache`, by the bytes and requests that servers count, and the rows of the same files on a disk."""

import errno
import os
import random
import signal
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest

import resumable_streams as rs
from tests.support.data import ids, load, text_rows, write_shards
from tests.support.hub import COMMIT, REPO
from tests.support.ranks import FORK_SERVER

MB = 1 << 20


@pytest.fixture
def cache(tmp_path_factory):
    return rs.Cache(tmp_path_factory.mktemp("cache") / "new", max_bytes=100 * MB)


def corpus(folder, kind="jsonl", rows=1000):
    return write_shards(folder, kind, [rows] * 4, rows=lambda count, start: text_rows(count, 1000, start), group=100)


def blocks_in(cache):
    return sorted(Path(cache.folder).glob("*/*.block"))


def size_of(cache):
    sizes = []
    for path in Path(cache.folder).glob("*/*"):
        try:
            sizes.append(path.stat().st_size)
        except FileNotFoundError:
            continue
    return sum(sizes)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "feather.arrow", "jsonl.gz", "csv.zst"])
def test_a_second_epoch_and_a_second_run_fetch_next_to_nothing(server, cache, kind):
    paths = corpus(server.root, kind)
    dataset, size = load(server.urls(paths)), sum(map(os.path.getsize, paths))
    stream, plain = (rs.resumable(dataset, cache=each).shuffle(0, buffer_size=200) for each in (cache, None))
    assert list(stream) == list(plain) and stream.state_dict() == plain.state_dict()
    assert "4 of them can be cached" in stream.explain()
    stream.set_epoch(1)
    second_run = rs.resumable(dataset, cache=cache, lanes=3).shuffle(5)
    server.settle(), server.reset()
    assert sorted(ids(stream)) == sorted(ids(second_run)) == list(range(4000))
    assert server.settle() < 0.02 * size


@pytest.mark.parametrize("largest_in_git", [0, 10 * MB])
def test_nothing_that_is_cached_is_resolved(hub, cache, largest_in_git):
    hub.largest_in_git = largest_in_git
    corpus(hub.root / COMMIT / "data", "parquet")
    dataset = load(f"hf://datasets/{REPO}/data/*.parquet", "parquet")
    rows = ids(rs.resumable(dataset, cache=cache).shuffle(0))
    rs.storage.backends.hub.links._resolvers.clear()  # as in a new process
    hub.reset(), hub.cdn.reset()
    assert sorted(ids(rs.resumable(dataset, cache=cache).shuffle(1))) == sorted(rows) == list(range(4000))
    assert [path for _, path, _ in hub.requests if "/resolve/" in path] == hub.cdn.requests == []


def rewrite(path):
    """At the same size."""
    Path(path).write_bytes(Path(path).read_bytes().replace(b"the", b"THE"))


def test_a_file_that_has_changed_is_fetched_again(server, cache):
    paths = corpus(server.root)
    before = list(rs.resumable(load(server.urls(paths)), cache=cache))
    rewrite(paths[1])
    assert list(rs.resumable(load(server.urls(paths)), cache=cache)) == list(rs.resumable(load(paths))) != before


def test_cached_bytes_are_never_joined_with_those_of_a_later_version(server, cache):
    (path,) = write_shards(server.root, "jsonl", [5000], rows=lambda count, start: text_rows(count, 1000, start))
    original, stream = Path(path).read_bytes(), rs.resumable(load(server.urls([path])), cache=cache)
    list(islice(stream, 100))
    server.settle(), (times := os.stat(path)), rewrite(path)
    with pytest.raises(rs.DataChangedError, match="was replaced"):
        list(stream)
    Path(path).write_bytes(original), os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert list(stream) == list(rs.resumable(load([path])))  # so no new byte was kept as an old one


def test_damaged_blocks_cost_only_a_fetch(server, cache):
    paths = corpus(server.root)
    stream, rows = rs.resumable(load(server.urls(paths)), cache=cache), list(rs.resumable(load(paths)))
    assert list(stream) == rows
    flipped, cut, emptied, swapped, other, *_ = blocks_in(cache)
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\0")
    cut.write_bytes(cut.read_bytes()[:1000]), emptied.write_bytes(b""), swapped.write_bytes(other.read_bytes())
    for requests in (range(1, 5), [0]):
        server.settle(), server.reset()
        assert list(stream) == rows
        assert len(server.requests) in requests


def test_a_full_disk_costs_only_a_fetch(server, cache, monkeypatch, caplog):
    def on_a_full_disk(path, mode, **options):
        if mode == "wb":
            Path(path).write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open(path, mode, **options)

    monkeypatch.setattr("resumable_streams.storage.cache.open", on_a_full_disk, raising=False)
    assert ids(rs.resumable(load(server.urls(corpus(server.root))), cache=cache)) == list(range(4000))
    assert "No space left" in caplog.text and not blocks_in(cache)


def test_rows_are_exact_while_requests_fail(server, cache):
    dataset = load(server.urls(corpus(server.root)))
    stream = rs.resumable(dataset, cache=cache, retry=rs.Retry(first_delay=0.001, stall=0.2)).shuffle(0)
    expected = list(rs.resumable(dataset).shuffle(0))
    server.fail_every(3, stall=0.3)
    assert list(stream) == list(stream) == expected


def test_it_removes_only_its_own_files_and_keeps_them_from_other_users(server, tmp_path):
    cache, own = rs.Cache(tmp_path / "cache", max_bytes=8 * MB), tmp_path / "cache" / "ab" / "notes.txt"
    stream = rs.resumable(load(server.urls(corpus(server.root, rows=3000))), cache=cache)
    next(iter(stream)), own.parent.mkdir(exist_ok=True), own.write_text("mine")
    assert len(list(stream)) == 12_000
    assert own.exists() and 7 * MB < size_of(cache) <= 1.1 * 8 * MB and not os.stat(cache.folder).st_mode & 0o077


def test_a_trim_that_was_killed_is_taken_over(cache):
    cache.put("first", b"1")
    (tally := Path(cache.folder, "written-0")).write_bytes(b"." * 1000)
    cache.put("second", b"2")
    assert (cache.get("first"), cache.get("second"), tally.read_bytes()) == (b"1", b"2", b".")


def check_epochs(urls, paths, cache, seed, epochs):
    texts = [row["text"] for row in rs.resumable(load(paths))]
    stream = rs.resumable(load(urls), cache=cache).shuffle(seed)
    for epoch in range(epochs):
        stream.set_epoch(epoch)
        assert sum(texts[row["id"]] == row["text"] for row in stream) == len(texts)


def send(processes, number):
    for process in (each for each in processes if each.is_alive()):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


@pytest.mark.heavy
def test_eight_processes_that_are_killed_share_a_cache_of_half_the_corpus(server, tmp_path):
    paths, context, rng = corpus(server.root, rows=8000), FORK_SERVER, random.Random(0)
    cache = rs.Cache(tmp_path / "cache", max_bytes=sum(map(os.path.getsize, paths)) // 2)

    def started(seed):
        (process := context.Process(target=check_epochs, args=(server.urls(paths), paths, cache, seed, 1))).start()
        return process

    processes, sizes, kills = list(map(started, range(8))), [], 0
    while any(each.is_alive() for each in processes):
        time.sleep(0.1)
        send(processes, signal.SIGSTOP)  # or the count would have files that were never there together
        sizes.append(size_of(cache))
        send(processes, signal.SIGCONT)
        if kills < 8 and sizes[-1] > cache.max_bytes / 2 and processes[victim := rng.randrange(8)].is_alive():
            processes[victim].kill(), processes[victim].join()
            processes[victim], kills = started(8 + kills), kills + 1
    assert kills == 8 and [each.exitcode for each in processes] == [0] * 8
    assert 0.9 * cache.max_bytes < max(sizes) <= 1.1 * cache.max_bytes


@pytest.mark.parametrize(("folder", "size"), [("s3://b/c", 1e9), (None, 1e9), ("", 1e9), ("c", 200), ("c", "200GB")])
def test_wrong_arguments_are_refused(folder, size):
    with pytest.raises(ValueError, match=r"folder on this machine|max_bytes must be"):
        rs.Cache(folder, max_bytes=size)
