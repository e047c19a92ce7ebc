"""Seeking, faults and changed files over HTTP."""

import os
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from resumable_streams.storage.settings import HEAD
from tests.support.data import FORMATS, batch_ids, encode, flat, ids, load, make_rows, text_rows, write_shards
from tests.support.marks import shares_files
from tests.support.ranks import FORK_SERVER

QUICK = rs.Retry(patience=20, first_delay=0.005, stall=0.3)


def state_at(dataset, count):
    stream = rs.resumable(dataset)
    for _ in islice(stream, count):
        pass
    return stream.state_dict()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"group": 500}) for kind in [*FORMATS, "jsonl.gz"]),
        ("parquet", {"group": 10**6, "write_page_index": True}),
        ("parquet", {"group": 10**6, "data_page_version": "2.0"}),
    ],
)
def test_a_resume_fetches_little_and_opens_no_finished_shard(server, kind, options):
    rows = 2500 if kind == "tar" else 10_000
    paths = write_shards(server.root, kind, [20, rows], rows=text_rows, **options)
    local, remote = load(paths), load(server.urls(paths))
    stop = 20 + rows * 9 // 10
    stream = rs.resumable(local)
    rest = iter(stream)
    list(islice(rest, stop))
    resumed = rs.resumable(remote)
    server.settle(), server.reset()
    resumed.load_state_dict(stream.state_dict())
    assert server.settle() <= 2 * HEAD  # a sample of each file
    server.reset()
    rows = iter(resumed)
    assert next(rows)["text"] == next(rest)["text"]
    assert server.settle() < min(4e6, 0.35 * os.path.getsize(paths[1]))
    assert server.opened() == {Path(paths[1]).name} and len(server.requests) < 20
    assert [row["text"] for row in rows] == [row["text"] for row in rest]


@pytest.mark.parametrize("kind", [*FORMATS, "jsonl.gz", "csv.zst"])
def test_a_shards_last_row_finishes_it(server, kind):
    dataset = load(server.urls(write_shards(server.root, kind, [6, 6])))
    resumed, state = rs.resumable(dataset), state_at(dataset, 6)
    resumed.load_state_dict(state)
    server.settle(), server.reset()
    assert ids(resumed) == list(range(6, 12))
    assert server.opened() == {f"part-001.{kind}"}


def test_only_the_last_block_is_mapped_again(tmp_path):
    mapped = []
    dataset = load(write_shards(tmp_path, "jsonl", [25])).map(
        lambda c: mapped.append(c["id"][0]) or {}, batched=True, batch_size=10
    )
    for stop, expected in ((9, [0, 10, 20]), (10, [0, 10, 20]), (11, [10, 20]), (24, [20]), (25, [])):
        resumed = rs.resumable(dataset)
        resumed.load_state_dict(state_at(dataset, stop))
        mapped.clear()
        assert len(list(resumed)) == 25 - stop and mapped == expected


@pytest.mark.parametrize(
    ("kind", "context"), [("jsonl", "fork"), ("parquet", "fork"), ("csv.gz", "fork"), ("jsonl", FORK_SERVER)]
)
def test_rows_are_exact_while_every_third_request_fails(server, kind, context):
    paths = write_shards(server.root, kind, [300] * 4, rows=text_rows, group=50)
    dataset = load(server.urls(paths))

    def make(dataset):
        stream = rs.resumable(dataset.shuffle(seed=0, buffer_size=50), retry=QUICK)
        return rs.ResumableLoader(stream, 10, 2, multiprocessing_context=context if dataset is not local else "fork")

    local = load(paths)
    server.fail_every(3)
    with make(dataset) as loader:
        found = batch_ids(islice(loader, 50))
        loader.load_state_dict(loader.state_dict()) if context == "fork" else None
        found += batch_ids(loader)
    assert found == batch_ids(make(local)) and server.faults >= 4


def test_a_retry_goes_on_from_the_byte_reached_and_is_logged(server, caplog):
    (path,) = write_shards(server.root, "txt", [100], rows=text_rows)
    stream = rs.resumable(load(server.urls([path])), retry=QUICK)
    stream.explain()
    server.reset(), server.fail_every(1, ["cut"] * 3 + [None] * 99)
    assert len(list(stream)) == 100
    assert server.settle() == os.path.getsize(path) and "trying again" in caplog.text


def test_retry_after_is_honoured_and_patience_ends(server, caplog):
    stream = rs.resumable(load(server.urls(write_shards(server.root, "txt", [3]))), retry=rs.Retry(0.3, 0.001))
    server.forced_status, server.retry_after = 429, "7"
    server.reset()
    with pytest.raises(rs.StorageError, match=r"part-000.txt still fails \(HTTP 429\)"):
        list(stream)
    assert len(server.requests) == 2
    assert rs.Retry().patience >= 600


@pytest.mark.parametrize("status", [403, 404])
def test_a_lasting_refusal_fails_at_once_without_credentials(server, status):
    (url,) = server.urls(write_shards(server.root, "txt", [3]))
    dataset = load(url.replace("://", "://user:secret@"), storage_options={"http": {"headers": {"X-Key": "secret"}}})
    stream = rs.resumable(dataset)
    assert "secret" not in str(stream.state_dict()) + stream.explain()
    server.forced_status = status
    for call in (lambda: list(stream), lambda: rs.resumable(dataset)):
        server.reset()
        with pytest.raises(rs.ResumableError, match=r"part-000\.txt") as raised:
            call()
        assert len(server.requests) == 1 and "secret" not in str(raised.value) and raised.value.__cause__ is None


def test_a_listing_outlasts_a_503(server):
    dataset = load(server.urls(write_shards(server.root, "txt", [3, 3])))
    server.fail_every(1, ["503"] * 4 + [None] * 99)
    assert len(list(rs.resumable(dataset, retry=QUICK))) == 6


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "jsonl.gz"])
@shares_files
def test_a_server_that_ignores_range(server, kind):
    paths = write_shards(server.root, kind, [1500, 20], rows=text_rows, group=100)
    dataset, expected = load(server.urls(paths)), list(load(paths))
    state = state_at(dataset, 1000)
    server.honours_range = False
    with pytest.warns(rs.ResumableWarning, match="ignores Range") as warnings:
        resumed = rs.resumable(dataset)
        resumed.load_state_dict(state)
        assert list(resumed) == expected[1000:]
        assert sorted(rs.resumable(dataset, lanes=3), key=lambda row: row["id"]) == expected
    assert sum("ignores Range" in str(each.message) for each in warnings) == 1


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", [*FORMATS, "jsonl.gz"])
def test_a_file_rewritten_at_the_same_size_is_refused(server, kind, remote):
    paths = (
        write_shards(server.root, kind, [10], start=10, compression="none")
        if kind == "parquet"
        else write_shards(server.root, kind, [10], start=10)
    )
    dataset = load(server.urls(paths) if remote else paths)
    state, data = state_at(dataset, 2), bytearray(Path(paths[0]).read_bytes())
    data[len(data) // 2] ^= 1
    Path(paths[0]).write_bytes(data)
    resumed = rs.resumable(dataset)
    with pytest.raises(rs.DataChangedError, match=f"part-000.{kind} has the size it had"):
        resumed.load_state_dict(state)
        list(resumed)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("change", ["replaced", "removed", "grown"])
def test_a_file_changed_while_open_is_refused(server, change, remote):
    paths = write_shards(server.root, "jsonl", [2000], rows=text_rows)
    path, rows = Path(paths[0]), iter(rs.resumable(load(server.urls(paths) if remote else paths)))
    next(rows), time.sleep(0.02)
    data = path.read_bytes()
    path.unlink()
    if change != "removed":
        path.write_bytes(data.swapcase() + encode(make_rows(change == "grown"), "jsonl"))
    with pytest.raises(rs.DataChangedError, match=r"part-000\.jsonl"):
        list(rows)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("lanes", [1, 3])
@shares_files
def test_an_object_stored_with_content_encoding_gives_every_row(server, name, lanes):
    rows, answer = list(text_rows(1000)), server.answer
    (server.root / name).write_bytes(encode(rows, "jsonl.gz"))
    dataset = load(f"{server.address}/{name}")

    def with_encoding(request):
        status, headers, body = answer(request)
        return status, headers | {"Content-Encoding": encoding}, body

    server.answer, encoding = with_encoding, "gzip"
    stream, resumed = rs.resumable(dataset, lanes=lanes), rs.resumable(dataset)
    head = list(islice(stream, 700))
    resumed.load_state_dict(stream.state_dict())
    assert sorted(head + list(resumed), key=lambda row: row["id"]) == rows
    encoding = "br"
    with pytest.raises(rs.StorageError, match="is sent with Content-Encoding: br"):
        rs.resumable(dataset)


def test_a_redirect_is_followed_verbatim(server):
    paths, answer = write_shards(server.root, "txt", [3]), server.answer
    dataset, signed = load(server.urls(paths)), "/part-000.txt?name=UTF-8%27%27a&Signature=%7E"

    def redirecting(request):
        if "?" not in request.path:
            return 302, {"Location": signed}, b""
        return answer(request) if request.path == signed else (403, {}, b"")

    server.answer = redirecting
    assert ids(rs.resumable(dataset)) == [0, 1, 2]


def test_a_netrc_entry_beside_an_authorization_header_is_no_outage(server, tmp_path, monkeypatch):
    options = {"http": {"headers": {"Authorization": "Bearer secret"}}}
    stream = rs.resumable(load(server.urls(write_shards(server.root, "txt", [3])), storage_options=options))
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with pytest.raises(rs.StorageError, match="Cannot combine AUTHORIZATION header"):
        list(stream)


def test_forked_workers_after_the_parent_has_read(server):
    dataset = load(server.urls(write_shards(server.root, "parquet", [20, 20])))
    stream = rs.resumable(dataset)
    assert ids(stream) == list(range(40))
    assert sorted(flat(batch_ids(StatefulDataLoader(stream, num_workers=2)))) == list(range(40))
    assert ids(stream) == list(range(40))


@pytest.mark.heavy
def test_files_and_threads_do_not_pile_up(server):
    def held(shards):
        paths = write_shards(server.root / str(shards), "parquet", [5] * shards)
        stream = rs.resumable(load(paths, features=None).shuffle(seed=0, buffer_size=5))
        threads = set(threading.enumerate())  # those of earlier tests come and go
        return max(open_files() + len(set(threading.enumerate()) - threads) for _ in stream)

    def open_files():
        return sum(str(server.root) in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())

    assert held(200) <= held(20) + 10


LEAVE = """
import gc, os, sys
import resumable_streams as rs
from tests.support.data import load
for path in sys.argv[3:]:
    rs.resumable(load(path))  # makes the slow imports once for all children
gc.freeze()  # a child would otherwise copy and search the whole heap as it exits
for attempt in range(20):
    if not (child := os.fork()):
        rows = iter(rs.resumable(load(sys.argv[1 + attempt % 2])))
        for _ in range(1 + 1200 * (attempt % 4 > 1)):  # far enough for the read-ahead to be busy
            next(rows)
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.heavy
def test_reading_a_row_and_leaving_exits_cleanly(server):
    kinds = ("parquet", "jsonl")
    urls = server.urls(flat(write_shards(server.root, kind, [4000], rows=text_rows, group=300) for kind in kinds))
    (local := server.root / "local").mkdir()
    command = [sys.executable, "-c", LEAVE, *urls, *flat(write_shards(local, kind, [1]) for kind in kinds)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=Path(__file__).parents[2])
    assert run.stdout.split() == ["0"] * 20, run.stderr
