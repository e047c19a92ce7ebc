"""Parquet, Arrow and tar shards whose columns and types differ from the first shard's."""

import io
import json
import tarfile
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Features, List, Value

import resumable_streams as rs
from resumable_streams.core.equality import same
from resumable_streams.testing import assert_resumes
from tests.support.data import encode, ids, load, make_rows, text_rows, write_shards
from tests.support.marks import shares_files, skips_over_1_percent

TABLES = ["parquet", "arrow", "feather.arrow"]
BAD = object()


def write_tables(folder, kind, *tables, group=100):
    paths = [folder / f"{number}.{kind}" for number in range(len(tables))]
    for path, table in zip(paths, map(pa.table, tables)):
        if kind == "parquet":
            pq.write_table(table, path, row_group_size=group)
        else:
            with (pa.ipc.new_stream if kind == "arrow" else pa.ipc.new_file)(str(path), table.schema) as writer:
                writer.write_table(table, max_chunksize=group)
    return paths


def typed(values, kind):
    return pa.array(values, kind)


GUESSES = {  # the first shard's column, the second shard's, and the values that the second gives
    "wider integer": ([1], typed([2, None], pa.int32()), [2, None]),
    "narrower integer": (typed([1], pa.int8()), [2, 300], [2, 300]),
    "large string": (["a"], typed(["b"], pa.large_string()), ["b"]),
    "all null": (["a"], [None, None], [None, None]),
    "no longer null": ([None], ["x", None], ["x", None]),
    "integer to float": ([0.5], [2, 2**53 + 1], [2.0, 2**53 + 1]),
    "float to integer": ([1], [2.0, 2.5], [2, 2.5]),
    "narrower float": (typed([0.5], pa.float32()), [0.25, 0.1], [0.25, 0.1]),
    "integer to text": (["a"], [5], ["5"]),
    "text to integer": ([1], ["7", "007", "x"], [7, "007", "x"]),
    "dictionary": (["a"], pa.array(["b", "b"]).dictionary_encode(), ["b", "b"]),
    "list for a scalar": ([1], [[1, 2]], [[1, 2]]),
    "struct keys": ([{"a": 1, "b": 0.5}], [{"c": "x", "b": 2}, None], [{"a": None, "b": 2.0, "c": "x"}, None]),
    "deep": (
        [[{"a": [0.5], "b": 1}]],
        [[{"a": [1, None], "c": 2}, None], None, []],
        [[{"a": [1.0, None], "b": None, "c": 2}, None], None, []],
    ),
}


@pytest.mark.parametrize("kind", TABLES[:2])
@pytest.mark.parametrize("name", GUESSES)
def test_inferred_types_are_a_guess(tmp_path, kind, name):
    first, later, expected = GUESSES[name]
    for group in (1, 100):  # alone, and among its neighbours
        rows = list(rs.resumable(load(write_tables(tmp_path, kind, {"v": first}, {"v": later}, group=group))))
        assert repr([row["v"] for row in rows[1:]]) == repr(expected)


@pytest.mark.parametrize("kind", TABLES)
def test_missing_and_extra_columns(tmp_path, kind):
    dataset = load(write_tables(tmp_path, kind, {"a": [1], "b": ["x"]}, {"c": [0.5, 1.5], "a": [2, 3]}, {"d": [4, 5]}))
    expected = [{"a": 1, "b": "x"}, {"a": 2, "b": None, "c": 0.5}, {"a": 3, "b": None, "c": 1.5}]
    expected += [{"a": None, "b": None, "d": 4}, {"a": None, "b": None, "d": 5}]
    assert assert_resumes(lambda: rs.resumable(dataset)) == expected
    for lanes in (1, 3):  # the later files have none of the wanted columns
        found = assert_resumes(lambda lanes=lanes: rs.resumable(dataset.select_columns("b"), lanes=lanes))
        assert sorted(found, key=str) == [{"b": "x"}, *[{"b": None}] * 4]


def test_a_later_file_without_a_column_that_an_option_names(tmp_path):
    paths = write_tables(tmp_path, "parquet", {"a": [1], "b": [2]}, {"a": [3], "c": [4]})
    assert list(rs.resumable(load(paths, columns=["b", "a"]))) == [{"a": 1, "b": 2}, {"a": 3, "b": None}]
    with pytest.raises(rs.BadDataError, match=r"1\.parquet.*filters=\(b > 0\)"):
        list(rs.resumable(load(paths, filters=[("b", ">", 0)])))


def test_label_names_in_a_later_file(tmp_path):
    first = pa.table({"v": [0]}, Features(v=ClassLabel(names=["cat", "dog"])).arrow_schema)
    dataset = load(write_tables(tmp_path, "parquet", first, {"v": ["dog", "bird"]}))
    assert [row["v"] for row in rs.resumable(dataset)] == [0, 1, "bird"]


NOT_UTF8 = pa.array([b"a", b"\xff", b"c", b"\xfe"]).view(pa.string())
DECLARED = {  # the feature, the column, and the values that it gives
    "overflow": (Value("int8"), [1, 300, None, -300], [1, BAD, None, BAD]),
    "fraction": (Value("int64"), [1.0, 2.0, 2.5], [1, 2, BAD]),
    "text": (Value("int64"), ["x", "2", None], [BAD, 2, None]),
    "shape": (Value("string"), [None, [1], None], [None, BAD, None]),
    "label": (ClassLabel(names=["cat", "dog"]), ["dog", "bird", "cat"], [1, BAD, 0]),
    "length": (List(Value("int32"), length=2), [[1, 2], [3], None, [4, 5]], [[1, 2], BAD, None, [4, 5]]),
    "deep": (
        List({"a": Value("int8"), "b": Value("string")}),
        [[{"x": 0, "a": 1}], [{"x": 0, "a": 1000}], [None], None],
        [[{"a": 1, "b": None}], BAD, [None], None],
    ),
    "not UTF-8": (Value("string"), NOT_UTF8, ["a", BAD, "c", BAD]),
    "not UTF-8, nested": (
        {"s": Value("string")},
        pa.StructArray.from_arrays([NOT_UTF8[:3]], ["s"]),
        [{"s": "a"}, BAD, {"s": "c"}],
    ),
    "far time": (Value("timestamp[ms]"), typed([0, 2**60], pa.timestamp("ms")), [datetime(1970, 1, 1), BAD]),
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("name", DECLARED)
@skips_over_1_percent
@shares_files
def test_a_value_that_does_not_fit_is_a_bad_row(tmp_path, kind, name):
    feature, column, values = DECLARED[name]
    numbers = range(len(values))
    good = [{"id": number, "v": value} for number, value in enumerate(values) if value is not BAD]
    for group in (1, 100):
        (path,) = write_tables(tmp_path, kind, {"id": numbers, "v": column, "other": numbers}, group=group)
        dataset = load(path, features=Features(id=Value("int64"), v=feature))
        stream, seen, first = rs.resumable(dataset), [], values.index(BAD)
        with pytest.raises(rs.BadDataError) as raised:
            seen.extend(stream)
        place = f"row {first}" if kind == "parquet" else "batch {}, row {}".format(*divmod(first, group))
        assert str(raised.value).startswith(f"{path}, {place}, column 'v': ") and raised.value.column == "v"
        (skipping := rs.resumable(dataset, on_bad_row="skip")).load_state_dict(stream.state_dict())
        assert same(seen, good[:first]) and same(list(skipping), good[first:])
        assert (skipping.progress().bad_rows, skipping.progress().bad_files) == (values.count(BAD), 0)
    found = assert_resumes(lambda: rs.resumable(dataset, lanes=3, on_bad_row="skip"))
    assert sorted(ids(found)) == ids(good)
    assert ids(rs.resumable(dataset.remove_columns("v"))) == list(numbers)


def test_an_unwanted_parquet_column_is_not_fetched(server):
    (path,) = write_shards(server.root, "parquet", [2000], rows=text_rows, group=500)
    dataset = load(server.urls([path]))
    for narrowed in (dataset.select_columns("id"), dataset.remove_columns("text")):
        server.reset()
        assert list(rs.resumable(narrowed)) == [{"id": i} for i in range(2000)]
        assert server.settle() < 200_000 < pq.read_metadata(path).row_group(0).column(1).total_compressed_size


def write_tar(path, *samples):
    with tarfile.open(path, "w") as archive:
        for number, sample in enumerate(samples):
            for suffix, value in sample.items():
                info = tarfile.TarInfo(f"{number}.{suffix}")
                info.size = len(data := value if isinstance(value, bytes) else json.dumps(value).encode())
                archive.addfile(info, io.BytesIO(data))
    return path


@skips_over_1_percent
def test_tar_members_that_drift(tmp_path):
    first = write_tar(tmp_path / "0.tar", {"id": 0, "json": {"a": 1, "b": 2}})
    later = write_tar(
        tmp_path / "1.tar", {"id": 1, "json": {"a": 3, "c": 4}, "txt": b"x"}, {"id": 2}, {"id": 3, "json": {"a": "x"}}
    )
    rows = assert_resumes(lambda: rs.resumable(load([first, later]).remove_columns(["__key__", "__url__"])))
    assert rows[1:] == [
        {"id": 1, "json": {"a": 3, "b": None, "c": 4}, "txt": "x"},
        {"id": 2, "json": None},
        {"id": 3, "json": {"a": "x", "b": None}},
    ]
    declared = load([first, later], features=Features(id=Value("int64"), json={"a": Value("int64")}))
    with pytest.raises(rs.BadDataError, match=r"1\.tar, byte [\d,]+, column 'json'"):
        list(rs.resumable(declared))
    stream = rs.resumable(declared, on_bad_row="skip")
    assert list(stream) == [{"id": 0, "json": {"a": 1}}, {"id": 1, "json": {"a": 3}}, {"id": 2, "json": None}]
    assert stream.progress().bad_rows == 1


def test_an_unwanted_tar_member_is_not_decoded(tmp_path):
    first = write_tar(tmp_path / "0.tar", {"id": 0, "json": {}, "txt": b"a"})
    dataset = load([first, write_tar(tmp_path / "1.tar", {"id": 1, "json": b"{"}, {"json": b"{"})])
    assert list(rs.resumable(dataset.select_columns("id"))) == [{"id": 0}, {"id": 1}, {"id": None}]
    with pytest.raises(rs.BadDataError, match=r"column 'json': the sample of 0\.json does not decode"):
        list(rs.resumable(dataset))


@pytest.mark.parametrize("end_blocks", [0, 1])
def test_tar_without_end_blocks(tmp_path, end_blocks, caplog):
    (path := tmp_path / "a.tar").write_bytes(encode(make_rows(8), "tar")[: (8 * 4 + end_blocks) * 512])
    assert assert_resumes(lambda: rs.resumable(load(path))) == list(load(path))
    assert ("no tar end blocks" in caplog.text) == (not end_blocks)


def test_a_tar_without_end_blocks_may_have_optional_members(tmp_path):
    first = write_tar(tmp_path / "0.tar", {"id": 0, "txt": b"a"})
    later = write_tar(tmp_path / "1.tar", {"id": 1}, {"id": 2, "txt": b"a"}, {"id": 3})
    later.write_bytes(later.read_bytes()[: 8 * 512])
    assert ids(assert_resumes(lambda: rs.resumable(load([first, later])))) == [0, 1, 2, 3]
