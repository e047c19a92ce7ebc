"""Real damage stops the run by name, with the last state still good; or is skipped, counted and resumed."""

import gzip
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Features, Value

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import encode, ids, load, make_rows, text_rows, write_shards
from tests.support.marks import shares_files, skips_over_1_percent

FEATURES = Features(id=Value("int64"), text=Value("string"))


def read_until_error(stream):
    seen = []
    with pytest.raises(rs.BadDataError) as raised:
        for row in stream:
            seen.append(row)
    return ids(seen), raised.value


@pytest.mark.parametrize(
    ("kind", "line", "message"),
    [
        ("jsonl", b'{"id": 5, "text": "cut', "not one JSON value"),
        ("jsonl", b'{"id": 5, "text": [\n  {"id": 50}', "not one JSON value"),
        ("jsonl", b'{"id": 5}, "text": "closed early"}', "other text follows"),
        ("jsonl", b'{"id": "five", "text": "a"}', "'id' is \"five\", which is no int64"),
        ("jsonl", b'{"id": 1' + b"0" * 30 + b"}", "which is no int64"),
        ("jsonl", b"[1, 2]", "not a JSON object"),
        ("jsonl", b'{"text": "\xff"}', "column 'text': the record is not UTF-8"),
        ("txt", b"row \xff", "not UTF-8"),
        ("csv", b"5,a,b", "3 fields and the header 2"),
        ("csv", b"five,a", "column 'id': the value does not fit its feature"),
        ("csv", b"5,\xff", "column 'text': the record is not UTF-8"),
    ],
)
@skips_over_1_percent
@shares_files
def test_a_bad_row(tmp_path, kind, line, message, caplog):
    whole, head = encode(make_rows(10), kind), encode(make_rows(5), kind)
    (path := tmp_path / f"a.{kind}").write_bytes(head + line + b"\n" + whole[len(head) :])
    dataset = load(path, features=None if kind == "txt" else FEATURES)
    stream = rs.resumable(dataset)
    seen, error = read_until_error(stream)
    assert seen == list(range(5)) and (error.file, error.offset) == (str(path), len(head))
    assert f"{path}, byte {len(head)}" in str(error) and message in str(error)

    skipping = rs.resumable(dataset, on_bad_row="skip")
    skipping.load_state_dict(stream.state_dict())
    assert ids(skipping) == list(range(5, 10)) and f"byte {len(head)}" in caplog.text
    assert skipping.progress().bad_rows == 1 + line.count(b"\n")
    assert sorted(ids(assert_resumes(lambda: rs.resumable(dataset, lanes=3, on_bad_row="skip")))) == list(range(10))


def cut(data):
    return data[: len(data) * 2 // 3]


def zeroed_from(fraction):
    return lambda data: data[: int(len(data) * fraction)].ljust(len(data), b"\0")


def flipped(at):
    def flip(data):
        place = at if isinstance(at, int) else int(len(data) * at)
        return data[:place] + bytes([data[place] ^ 0xFF]) + data[place:][1:]

    return flip


def flipped_in_a_page(data):
    """A checksum covers a page's values, and not the statistics in its header."""
    chunk = pq.ParquetFile(pa.BufferReader(data)).metadata.row_group(2).column(1)
    return flipped((chunk.dictionary_page_offset + chunk.data_page_offset) // 2)(data)


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        *(
            (kind, cut, "cut off")
            for kind in ("jsonl.gz", "jsonl.zst", "jsonl.bz2", "csv.gz", "parquet", "arrow", "tar")
        ),
        ("feather.arrow", cut, "corrupt"),
        ("arrow", lambda data: data[:-8], "cut off"),
        ("tar", lambda data: data[: data.index(b"000070.text")], "lacks members"),
        *((kind, zeroed_from(0.5), "zeroed") for kind in ("tar", "arrow")),
        *((kind, zeroed_from(0), "zeroed") for kind in ("jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "csv.lz4")),
        *((kind, zeroed_from(0.5), "corrupt") for kind in ("feather.arrow", "jsonl.zst")),
        ("parquet", zeroed_from(0.5), "footer"),
        ("tar", zeroed_from(0), "zeroed"),
        ("tar", lambda data: data.replace(data[data.index(b"000070.id") :][:512], bytes(512)), "zeroed"),
        ("arrow", lambda data: data[:-4] + bytes(100), "zeroed"),
        ("arrow", lambda data: data + data, "the file goes on"),
        ("jsonl.gz", lambda data: data + bytes(len(data)), "zeroed"),
        ("jsonl.zst", lambda data: data + bytes(100), "zeroed"),
        ("tar", flipped(1024 + 150), "header is corrupt"),
        ("jsonl.gz", flipped(-6), "checksum"),
        ("tar.gz", flipped(-6), "checksum"),
        ("jsonl.zst", flipped(-2), "corrupt"),
        ("jsonl.gz", lambda data: data + b"trailing garbage", "not the start of a gzip member"),
        ("csv", lambda data: data + b'1,"open', "never closed"),
        ("parquet", flipped_in_a_page, "corrupt"),
    ],
)
@skips_over_1_percent
def test_a_damaged_file(tmp_path, kind, damage, message):
    options = {"write_page_checksum": True} if kind == "parquet" else {}
    paths = write_shards(tmp_path, kind, [6, 100, 6], rows=text_rows, group=20, **options)
    dataset = load(paths, features=None if "tar" in kind else FEATURES)
    Path(paths[1]).write_bytes(damage(Path(paths[1]).read_bytes()))
    stream = rs.resumable(dataset)
    seen, error = read_until_error(stream)
    assert seen == list(range(len(seen))) and error.file == paths[1] and message in str(error)

    skipping = rs.resumable(dataset, on_bad_row="skip")
    skipping.load_state_dict(stream.state_dict())
    assert ids(skipping) == list(range(106, 112)) and skipping.progress().bad_files == 1
    rows = assert_resumes(lambda: rs.resumable(dataset, on_bad_row="skip"), stops=range(0, 112, 7))
    assert ids(rows) == seen + list(range(106, 112))


@pytest.mark.parametrize("on_bad_row", ["error", "skip"])
@pytest.mark.parametrize("kind", ["jsonl", "csv", "txt"])
def test_a_decompression_bomb_is_refused_in_bounded_memory(tmp_path, kind, on_bad_row):
    (path := tmp_path / f"a.{kind}.gz").write_bytes(
        gzip.compress(b"text\n" * (kind == "csv")) + gzip.compress(b"x" * 10**7) * 100
    )
    dataset = load(path, features=Features(text=Value("string")))
    stream = rs.resumable(dataset, limits=rs.Limits(record_bytes=10**6), on_bad_row=on_bad_row)
    tracemalloc.start()
    try:
        with pytest.raises(rs.BadDataError, match=r"longer than 1,000,000 bytes.*record_bytes="):
            list(stream)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("depth", [150, 100_000])
def test_nesting_is_limited(tmp_path, depth):
    (path := tmp_path / "a.jsonl").write_text('{"v": ' + "[" * depth + "]" * depth + "}\n")
    dataset = load(path, features=Features(v=Value("null")))
    with pytest.raises(rs.BadDataError, match=r"deeper than 100 levels.*nesting="):
        list(rs.resumable(dataset))
    if depth < 200:
        assert len(list(rs.resumable(dataset, limits=rs.Limits(nesting=200)))) == 1


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_page_seeks_in_every_column_layout(tmp_path, monkeypatch, index, version):
    monkeypatch.setattr("resumable_streams.formats.parquet.row_groups._SMALL_GROUP", 0)
    monkeypatch.setattr("resumable_streams.formats.parquet.row_groups._WORTH_SEEKING", 0)
    rows = [
        {
            "id": i,
            "text": None if i % 7 == 0 else f"t{i % 50}",
            "list": [i] * (i % 4) or None,
            "pair": {"a": i, "b": [str(i)]},
        }
        for i in range(900)
    ]
    options = {"data_page_size": 200, "write_batch_size": 13, "write_page_index": index, "data_page_version": version}
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=500, **options)
    for lanes in (1, 7):
        found = assert_resumes(lambda lanes=lanes: rs.resumable(load(path), lanes=lanes), stops=range(0, 900, 83))
        assert sorted(found, key=lambda row: row["id"]) == rows
