"""Damage that once was silent, and errors that are not damage."""

import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import interleave_datasets

import resumable_streams as rs
from resumable_streams.formats.arrow_errors import decoding
from resumable_streams.formats.parquet import thrift
from resumable_streams.storage.chunks import Damage
from resumable_streams.storage.file import File
from resumable_streams.testing import assert_resumes
from tests.support.data import encode, flat, ids, load, make_rows, text_rows, write_shards
from tests.support.marks import shares_files, skips_over_1_percent
from tests.support.mutations import SCALED_DOWN, rich_rows, write_parquet


@pytest.fixture
def scaled_down(monkeypatch):
    for name, value in SCALED_DOWN.items():
        monkeypatch.setattr(f"resumable_streams.{name}", value)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather.arrow", "tar", "jsonl.gz", "csv.zst"])
@skips_over_1_percent
@shares_files
def test_a_file_of_0_bytes_is_reported_once_and_moves_no_row(tmp_path, kind):
    paths = write_shards(tmp_path, kind, [5, 1, 9, 4, 1])
    sound, damaged = load([paths[0], *paths[2:4]]), load(paths)
    for path in paths[1::3]:
        Path(path).write_bytes(b"")
    with pytest.raises(rs.BadDataError, match=r"part-001.*0 bytes"):
        list(rs.resumable(damaged))
    for change in (lambda d: d, lambda d: d.shuffle(seed=1, buffer_size=3), lambda d: d.skip(3).take(14)):
        for lanes in (1, 2, 7):
            stream = rs.resumable(change(damaged), lanes=lanes, on_bad_row="skip")
            assert ids(stream) == ids(rs.resumable(change(sound), lanes=lanes))
    for lanes in (1, 2, 7):
        stream = rs.resumable(damaged.shuffle(seed=2, buffer_size=3), lanes=lanes, on_bad_row="skip")
        assert len(list(stream)) == 18 and stream.progress().bad_files == 2
    assert_resumes(lambda: rs.resumable(damaged, lanes=2, on_bad_row="skip"), stops=range(0, 18, 3))
    mixed = [rs.resumable(interleave_datasets([d, sound]), lanes=3, on_bad_row="skip") for d in (damaged, sound)]
    assert ids(mixed[0]) == ids(mixed[1])


@skips_over_1_percent
def test_a_source_of_nothing_but_0_bytes(tmp_path):
    dataset = load(paths := write_shards(tmp_path, "parquet", [1, 1]))
    for path in paths:
        Path(path).write_bytes(b"")
    stream = rs.resumable(dataset, lanes=3, on_bad_row="skip")
    assert list(stream) == [] and stream.progress().bad_files == 2


def edit_struct(data, start, change):
    """`data` with `change` applied to the Thrift struct at `start`. It flips one bit, so that no byte moves."""
    wanted, stop = thrift.read(data, start)
    change(wanted)
    for at in range(start, stop):
        for bit in range(7):
            flipped = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
            try:
                if thrift.read(flipped, start) == (wanted, stop):
                    return flipped
            except Damage:
                continue
    raise AssertionError("no single bit makes this change")


def flip_field(field, bit):
    field[1] ^= bit


def page_offsets(data, leaf):
    chunk = pq.read_metadata(pa.BufferReader(data)).row_group(0).column(leaf)
    at, stop = chunk.data_page_offset, chunk.data_page_offset + chunk.total_compressed_size
    while at < stop:
        yield at
        header, end = thrift.read(data, at)
        at = end + thrift.integer(header, 3)


def footer_start(data):
    return len(data) - 8 - int.from_bytes(data[-8:-4], "little")


LEAVES = {"text": 1, "tokens": 3}


@pytest.mark.parametrize("bit", [1, 16])
@pytest.mark.parametrize("column", LEAVES)
@pytest.mark.parametrize("way", ["whole", "local", "local, index", "remote, index", "remote"])
@skips_over_1_percent
def test_a_wrong_count_of_values_shifts_no_value_silently(request, server, way, column, bit):
    if way != "whole":
        request.getfixturevalue("scaled_down")
    rows = rich_rows(96, 0)
    data = write_parquet(rows, 96, write_page_index="index" in way)
    at = list(page_offsets(data, LEAVES[column]))[2]
    (path := server.root / "a.parquet").write_bytes(edit_struct(data, at, lambda page: flip_field(page[5][1][1], bit)))
    dataset = load(server.urls([path]) if "remote" in way else path)
    for lanes in (1, 3):
        stream = rs.resumable(dataset, lanes=lanes, on_bad_row="skip")
        found = list(stream)
        assert stream.progress().bad_files
        if way != "remote":  # there the counts are known only at the chunk's end
            assert all(row == rows[row["id"]] for row in found)
            assert_resumes(lambda lanes=lanes: rs.resumable(dataset, lanes=lanes, on_bad_row="skip"), stops=[1, 15, 30])


@pytest.mark.parametrize("column", LEAVES)
@pytest.mark.parametrize("field", [1, 2, 3], ids=["offset", "size", "first row"])
def test_a_damaged_page_index_costs_no_row(tmp_path, scaled_down, caplog, column, field):
    rows = rich_rows(96, 0)
    data = write_parquet(rows, 96, write_page_index=True)
    group = thrift.members(thrift.read(data, footer_start(data))[0], 4)[0]
    at = thrift.integer(thrift.members(group, 1)[LEAVES[column]], 4)
    data = edit_struct(data, at, lambda index: flip_field(thrift.members(index, 1)[2][field], 1))
    (path := tmp_path / "a.parquet").write_bytes(data)
    assert assert_resumes(lambda: rs.resumable(load(path)), stops=range(0, 96, 17)) == rows
    assert sorted(rs.resumable(load(path), lanes=5), key=lambda row: row["id"]) == rows
    assert "page index" in caplog.text


@skips_over_1_percent
def test_a_resume_at_the_edge_of_a_damaged_group(tmp_path, server, scaled_down):
    data = write_parquet(rich_rows(144, 0), 48)
    at = pq.read_metadata(pa.BufferReader(data)).row_group(1).column(1).data_page_offset
    (path := tmp_path / "a.parquet").write_bytes(edit_struct(data, at, lambda page: flip_field(page[5][1][1], 16)))
    dataset = load(server.urls([path]))
    assert ids(assert_resumes(lambda: rs.resumable(dataset, on_bad_row="skip"), stops=[47, 48])) == list(range(48))


def with_footer(data, change):
    footer = thrift.read(data, start := footer_start(data))[0]
    change(footer)
    return data[:start] + (new := thrift.write(footer)) + len(new).to_bytes(4, "little") + b"PAR1"


def test_a_footer_that_counts_no_rows_is_an_old_writers(tmp_path):
    data = with_footer(encode(make_rows(10), "parquet"), lambda footer: footer.update({3: thrift.of_integer(0)}))
    (path := tmp_path / "a.parquet").write_bytes(data)
    for lanes in (1, 3):
        assert sorted(ids(rs.resumable(load(path), lanes=lanes))) == list(range(10))
        assert sorted(ids(rs.resumable(load(path).skip(3), lanes=lanes))) == list(range(3, 10))


@pytest.mark.parametrize("rows", [0, -4, 3, 5, 1 << 40])
def test_a_wrong_count_of_a_groups_rows(tmp_path, rows):
    def change(footer):
        thrift.members(footer, 4)[1][3] = thrift.of_integer(rows)

    (path := tmp_path / "a.parquet").write_bytes(with_footer(encode(make_rows(10), "parquet"), change))
    with pytest.raises(rs.BadDataError, match="footer is corrupt"):
        list(rs.resumable(load(path)))


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 20, reason="older versions have no histograms")
@pytest.mark.parametrize(("group", "leaf"), [(0, 0), (1, 1), (127, 0), (127, 1), (128, 0), (149, 1)])
@skips_over_1_percent
def test_a_footer_that_would_abort_pyarrow(tmp_path, group, leaf):
    """Groups of two columns are tried 128 at a time."""

    def change(footer):
        chunk = thrift.members(thrift.members(footer, 4)[group], 1)[leaf]
        thrift.member(chunk, 3)[16] = [12, {3: [9, [6, [0] * 7]]}]  # a histogram of too many levels

    (path := tmp_path / "a.parquet").write_bytes(with_footer(encode(make_rows(600), "parquet"), change))
    stream = rs.resumable(load(path), on_bad_row="skip")
    assert ids(stream) == list(range(4 * group)) and stream.progress().bad_files == 1


def test_a_footer_that_only_pyarrow_can_parse_costs_a_resume_no_row(tmp_path, scaled_down, caplog):
    data = write_parquet(rows := rich_rows(96, 0), 96)
    at = data.index(b"\x19\x1c", data.index(b"\x16\xc0\x01", footer_start(data))) + 1  # the row groups' item type
    (path := tmp_path / "a.parquet").write_bytes(data[:at] + b"\x18" + data[at + 1 :])
    assert assert_resumes(lambda: rs.resumable(load(path)), stops=[40, 90]) == rows
    assert "the footer is damaged" in caplog.text


def test_an_arrow_footer_that_leaves_out_a_batch(tmp_path):
    data = encode(make_rows(12), "feather.arrow")
    first_batch = data.index(b"\xff" * 4, 12).to_bytes(8, "little")
    (path := tmp_path / "a.arrow").write_bytes(data.replace(b"\3\0\0\0" + first_batch, b"\2\0\0\0" + first_batch))
    assert pa.ipc.open_file(path.read_bytes()).read_all().num_rows == 8
    with pytest.raises(rs.BadDataError, match="footer is corrupt"):
        list(rs.resumable(load(path)))


@pytest.mark.parametrize("remote", [False, True])
@skips_over_1_percent
def test_a_resume_at_a_gzip_restart_loses_what_the_unbroken_run_loses(server, scaled_down, monkeypatch, remote):
    monkeypatch.setattr("resumable_streams.storage.chunks.CHUNK", 1 << 15)
    monkeypatch.setattr("resumable_streams.storage.compression.gzip._MOST_OUTPUT", 20_000)
    (path,) = write_shards(server.root, "jsonl.gz", [300], rows=text_rows)
    dataset, data = load(server.urls([path]) if remote else path), Path(path).read_bytes()
    for at in range(60_000, 120_000, 15_000):
        Path(path).write_bytes(data[:at] + random.Random(at).randbytes(40_000) + data[at + 40_000 :])
        count = len(list(rs.resumable(dataset, on_bad_row="skip")))
        assert_resumes(lambda: rs.resumable(dataset, on_bad_row="skip"), stops=range(count - 1, 0, -12)[:4])


@pytest.mark.parametrize(
    "junk",
    [
        b"\x19\xf1\xff\xff\xff\xff\x07",  # 2 billion booleans
        b"\x19\xf7\xff\xff\xff\xff\x07" + bytes(100),
        b"\x1b\xff\xff\xff\xff\x07\x11",
        b"\x18\x7fshort",
        b"\x1c" * 100_000,
        b"\x16" + b"\xff" * 100_000,
        b"\x1e",
        b"",
    ],
    ids=range(8),
)
def test_thrift_stays_inside_its_input(junk):
    with pytest.raises(Damage):
        thrift.read(junk)


@pytest.mark.parametrize("error", [pa.ArrowMemoryError("malloc of size 64 failed"), OSError("std::bad_alloc")])
def test_a_lack_of_memory_in_arrow_is_not_damage(error):
    with pytest.raises(MemoryError), decoding("a test"):
        raise error


@pytest.mark.parametrize("error", [MemoryError, OSError, ValueError, TypeError, KeyError, pa.ArrowMemoryError])
@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather.arrow", "tar", "jsonl.gz", "jsonl.bz2"])
def test_an_error_of_any_read_is_never_skipped(tmp_path, scaled_down, monkeypatch, kind, error):
    for module in ("formats.random_access.CHUNK", "storage.ranges._LOCAL_READ", "storage.stream.FIRST_READ"):
        monkeypatch.setattr(f"resumable_streams.{module}", 1000)
    dataset, read = load(write_shards(tmp_path, kind, [20], rows=text_rows, group=10)), File.read
    with mock.patch.object(File, "read", autospec=True, side_effect=read) as counted:
        assert len(list(rs.resumable(dataset))) == 20
    for failing in random.Random(0).sample(range(counted.call_count), 3):
        calls = iter(range(1000))

        def read_or_fail(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise error("not damage")
            return read(*arguments)

        with mock.patch.object(File, "read", read_or_fail), pytest.raises(error, match="not damage"):
            list(rs.resumable(dataset, on_bad_row="skip"))


LEAVE = """
import sys
import resumable_streams as rs
from tests.support.data import load

unfinished = []
for url in sys.argv[1:]:
    for dataset in (plain := load(url), plain.shuffle(seed=0, buffer_size=50)):
        for count in (1, 700):
            unfinished.append(rows := iter(rs.resumable(dataset)))
            for _ in range(count):
                next(rows)
print(len(unfinished))
"""


@pytest.mark.heavy
def test_leaving_streams_unfinished_prints_nothing(server):
    kinds = ("parquet", "jsonl.gz", "jsonl.zst", "arrow", "tar")
    paths = flat(write_shards(server.root, kind, [1500], rows=text_rows, group=100) for kind in kinds)
    command = [sys.executable, "-c", LEAVE, *paths, *server.urls(paths)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=Path(__file__).parents[2])
    assert (run.returncode, run.stdout, run.stderr) == (0, "40\n", "")
