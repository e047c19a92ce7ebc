"""Files as people really have them give the clean file's rows, on any lanes and from any position."""

import codecs
import gzip
import json
import math

import pytest
import zstandard
from datasets import Features, Value

import resumable_streams as rs
from resumable_streams.core.equality import same
from resumable_streams.testing import assert_resumes
from tests.support.data import compress, encode, load, make_rows, write_shards
from tests.support.marks import quick_first, replays_a_shard, shares_files

ROWS = make_rows(12)
FEATURES = Features(id=Value("int64"), text=Value("string"))


def assert_gives(dataset, expected, stops=None, lanes=(1, 2, 5)):
    for count in lanes:
        rows = assert_resumes(lambda count=count: rs.resumable(dataset, lanes=count), stops=stops)
        assert same(sorted(rows, key=order), sorted(expected, key=order)) and (count > 1 or same(rows, expected))


def order(row):
    return row.get("id", row.get("text"))


def in_frames(extension):
    return lambda data: b"".join(compress(data[at : at + 37], extension) for at in range(0, len(data), 37))


def long_window(data):
    packer = zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(window_log=31)
    ).compressobj()
    return packer.compress(data) + packer.flush()


ODDITIES = {
    "bom": ("", lambda data: codecs.BOM_UTF8 + data, {}),
    "crlf": ("", lambda data: data.replace(b"\n", b"\r\n"), {}),
    "lone cr": ("", lambda data: data.replace(b"\n", b"\r"), {}),
    "no final newline": ("", lambda data: data.rstrip(), {}),
    "blank lines": ("", lambda data: b"\n" + data.replace(b"\n", b"\n\n \r\n"), {}),
    "utf-16": ("", lambda data: data.decode().encode("utf-16"), {"encoding": "utf-16"}),
    "utf-16 big-endian": (
        "",
        lambda data: codecs.BOM_UTF16_BE + data.decode().encode("utf-16-be"),
        {"encoding": "utf-16"},
    ),
    "utf-16 in gzip": (".gz", lambda data: gzip.compress(data.decode().encode("utf-16")), {"encoding": "utf-16"}),
    "upper-case gzip": (".GZ", gzip.compress, {}),
    "gzip under a plain name": ("", gzip.compress, {}),
    "multi-member gzip": (".gz", in_frames("gz"), {}),
    "padded gzip": (".gz", lambda data: gzip.compress(data) + bytes(100), {}),
    "multi-frame zstd": (".zst", in_frames("zst"), {}),
    "multi-stream bz2": (".bz2", in_frames("bz2"), {}),
    "long-window zstd": (".zst", long_window, {}),
}


@pytest.mark.parametrize("read_size", quick_first(1, [1 << 16, 5]))
@pytest.mark.parametrize("kind", ["jsonl", "txt", "csv"])
@pytest.mark.parametrize("name", ODDITIES)
@shares_files
def test_odd_bytes(tmp_path, name, kind, read_size, small_reads):
    if (name, kind) == ("blank lines", "txt"):
        pytest.skip("a blank line of text is a row")
    small_reads(max(read_size, 19) if kind == "csv" else read_size)  # pandas takes 2 ms for each read
    suffix, change, options = ODDITIES[name]
    (path := tmp_path / f"données d'été 1.{kind.upper()}{suffix}").write_bytes(change(encode(ROWS, kind)))
    # `load_dataset` reads the head of JSON itself unless it has features, and cannot read some of these.
    options = {**options, "features": FEATURES} if kind == "jsonl" else options
    assert_gives(
        load(path, **options), [{"text": row["text"]} for row in ROWS] if kind == "txt" else ROWS, lanes=(1, 5)
    )


@pytest.mark.parametrize("kind", ["jsonl", "txt", "csv"])
@shares_files
def test_unicode_line_separators_are_text(tmp_path, kind):
    text = "a\u2028b\u2029c\x85d\x0ce"
    lines = {"jsonl": json.dumps({"text": text}, ensure_ascii=False), "txt": text, "csv": text}
    (path := tmp_path / f"a.{kind}").write_text("text\n" * (kind == "csv") + (lines[kind] + "\n") * 3)
    assert_gives(load(path), [{"text": text}] * 3)


def test_odd_json_values(tmp_path):
    lines = ['{"id": 0, "x": 1.5, "big": 1}', '{"x": NaN, "id": 1}', '{"big": 123456789012345678901234567890, "id": 2}']
    (path := tmp_path / "a.jsonl").write_text("\n".join([*lines, '{"id": 9223372036854775807, "x": -Infinity}']))
    expected = [(0, 1.5, 1.0), (1, math.nan, None), (2, None, 1.2345678901234568e29), (2**63 - 1, -math.inf, None)]
    assert_gives(load(path), [dict(zip(("id", "x", "big"), values)) for values in expected])


@pytest.mark.parametrize(("kind", "padding"), [("jsonl", 1), ("jsonl", 1100), ("csv", 1)])
@shares_files
def test_a_column_that_starts_null(tmp_path, kind, padding):
    rows = [{"id": i, "text": "x" * padding, "late": None if i < 10_000 else f"value {i}"} for i in range(10_005)]
    (path := tmp_path / f"a.{kind}").write_bytes(encode(rows, kind))
    assert_gives(load(path), rows, stops=[9_999, 10_001], lanes=(1, 2))


def test_csv_cells_unlike_the_head(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "id,n\n" + "".join(f"{i},1\n" for i in range(10_000)) + "-3,\n-2,1.5\n-1,2\n"
    )
    assert same(list(rs.resumable(load(path)))[-3:], [{"id": -3, "n": None}, {"id": -2, "n": 1.5}, {"id": -1, "n": 2}])


@pytest.mark.parametrize(
    "hidden", [lambda rows: gzip.compress(encode(rows, "jsonl")), lambda rows: json.dumps(rows).encode()]
)
def test_take_and_skip_inside_a_file_whose_name_hides_its_form(tmp_path, hidden):
    rows = make_rows(200)
    (plain := tmp_path / "a.jsonl").write_bytes(encode(rows[:5], "jsonl"))
    (other := tmp_path / "b.jsonl").write_bytes(hidden(rows[5:]))
    for start, count in ((7, 500), (150, 20), (0, 160)):
        assert_gives(load([plain, other]).skip(start).take(count), rows[start : start + count], stops=[3])


@pytest.mark.parametrize("first", [0, 1])
@replays_a_shard
@shares_files
def test_a_json_array_among_json_lines(tmp_path, first):
    (array := tmp_path / "a.json").write_text(json.dumps(ROWS[:6], indent=2))
    (lines := tmp_path / "b.json").write_bytes(encode(ROWS[6:], "jsonl"))
    assert_gives(load([lines, array] if first else [array, lines]), ROWS[6 * first :] + ROWS[: 6 * first])


@pytest.mark.parametrize(("header", "options"), [("", {}), ("Monthly report\n", {"skiprows": 1})])
@shares_files
def test_csv_with_quoted_newlines_another_separator_and_a_title(tmp_path, header, options, small_reads):
    small_reads()
    rows = [{"id": i, "text": f'one\n{i};"two"\r\n'} for i in range(8)]
    body = "".join(f'{row["id"]};"{row["text"].replace(chr(34), 2 * chr(34))}"\n' for row in rows)
    (path := tmp_path / "a.csv").write_bytes(f"{header}id;text\n{body}".encode())
    assert_gives(load(path, sep=";", **options), rows)


def test_an_ambiguous_file_gets_a_message_that_names_the_cause(tmp_path):
    (path := tmp_path / "a.csv").write_text("Monthly report\nid,text\n1,a\n")
    with pytest.raises(rs.BadDataError, match="skiprows="):
        list(rs.resumable(load(path)))
    (path := tmp_path / "a.txt").write_text("one\ntwo\n" * 9, encoding="utf-16")
    for lanes in (1, 3):
        with pytest.raises(rs.BadDataError, match='encoding="utf-16"'):
            list(rs.resumable(load(path), lanes=lanes))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrow", "feather.arrow", "jsonl.gz", "tar"])
@shares_files
def test_empty_shards(tmp_path, kind):
    paths = write_shards(tmp_path, kind, [5, 0, 7, 0])
    if kind in ("jsonl", "csv"):  # in the other formats, even a file without rows has some bytes
        (empty := tmp_path / f"z.{kind}").touch()
        paths.append(empty)
    dataset = load(paths).select_columns(["id", "text"])
    assert_gives(dataset, ROWS)


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.heavy
def test_a_50_mb_line(tmp_path, kind):
    rows = [*ROWS[:2], {"id": 2, "text": "long, " * 8_400_000}, *ROWS[3:5]]
    (path := tmp_path / f"a.{kind}").write_bytes(encode(rows, kind))
    assert_gives(load(path, features=FEATURES), rows, stops=[2, 3], lanes=(1, 3) if kind == "jsonl" else (1,))


@pytest.mark.parametrize("kind", ["jsonl", "txt", "csv"])
@pytest.mark.parametrize("kept", [0, 4])
def test_a_zeroed_text_file_is_not_taken_for_an_empty_one(tmp_path, kind, kept):
    (good,) = write_shards(tmp_path, kind, [3])
    (zeroed := tmp_path / f"z.{kind}").write_bytes(encode(ROWS[:kept], kind) * bool(kept) + bytes(500))
    with pytest.raises(rs.BadDataError, match=f"z.{kind}, byte"):
        list(rs.resumable(load([good, zeroed])))
