"""Every format gives the rows of `datasets`, and resumes from every position."""

import io
import json
import zipfile
from datetime import datetime
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Features, List, Value

import resumable_streams as rs
from resumable_streams.core.equality import same
from resumable_streams.testing import assert_resumes
from tests.support.data import COMPRESSED, FORMATS, NEW_DATASETS, encode, ids, load, make_rows, text_rows, write_shards
from tests.support.marks import replays_a_shard, shares_files

PARQUET_TESTING = Path(__file__).parents[1] / "fixtures" / "parquet-testing"
OTHER_WRITERS = [
    "alltypes_plain.parquet",
    "alltypes_tiny_pages.parquet",
    "datapage_v2.snappy.parquet",
    "delta_byte_array.parquet",
    "int32_with_null_pages.parquet",
    "list_columns.parquet",
    "lz4_raw_compressed.parquet",
    "nested_lists.snappy.parquet",
    "nullable.impala.parquet",
    "repeated_no_annotation.parquet",
    "sort_columns.parquet",
]


def assert_rows_of(dataset, **options):
    expected, rows = list(dataset), assert_resumes(lambda: rs.resumable(dataset), **options)
    assert expected and len(rows) == len(expected)
    for got, wanted in zip(rows, expected):
        assert same(got, wanted), (got, wanted)
        assert list(got) == list(wanted)


@pytest.mark.parametrize("kind", FORMATS + COMPRESSED)
def test_rows_and_resumes(tmp_path, kind, small_reads):
    small_reads(50)
    assert_rows_of(load(write_shards(tmp_path, kind, [9, 1, 14])))


@pytest.mark.parametrize("lanes", [2, 3, 7, 40])
@pytest.mark.parametrize("kind", [*FORMATS, "jsonl.gz"])
@shares_files
def test_lanes_hold_each_row_once(tmp_path, kind, lanes):
    dataset = load(write_shards(tmp_path, kind, [9, 1, 14]))
    assert sorted(ids(assert_resumes(lambda: rs.resumable(dataset, lanes=lanes)))) == list(range(24))


@pytest.mark.parametrize("kind", ["jsonl", "txt", "parquet", "feather.arrow"])
def test_one_file_feeds_every_lane_and_is_read_about_once(server, kind):
    (path,) = write_shards(server.root, kind, [4000], rows=text_rows, group=100)
    dataset = load(server.urls([path]))
    server.reset()
    stream = rs.resumable(dataset, lanes=4)
    assert sum(1 for _ in stream) == 4000
    assert all(800 < lane["rows"] < 1200 for lane in stream.state_dict()["lanes"].values())
    learning = 0 if NEW_DATASETS or kind != "jsonl" else 1  # `datasets` 4 leaves the types to us
    footers = 4 * pq.read_metadata(path).serialized_size if kind == "parquet" else 0
    assert server.settle() < (1.1 + learning) * Path(path).stat().st_size + footers


@pytest.mark.parametrize("name", OTHER_WRITERS)
def test_other_writers_parquet(name):
    path = PARQUET_TESTING / name
    assert path.is_file()
    try:
        dataset = load(path)
    except ValueError as error:
        pytest.skip(f"`datasets` cannot load it, so there are no right rows: {error}")
    count = len(list(dataset))  # one footer counts 0 rows for a file that has 6
    assert_rows_of(dataset, stops=[1, count // 2, count - 1, count])
    assert len(list(rs.resumable(dataset, lanes=3))) == count


def test_json_types(tmp_path):
    rows = [
        {"n": 1, "x": 1, "when": "2020-01-02T03:04:05", "tags": ["a"], "meta": {"a": 1, "b": [1.5, 2]}, "ok": True},
        {"x": 2.5, "n": 2, "when": "2021-01-02", "tags": [], "meta": {"b": [], "a": None}},
        {"n": None, "x": None, "when": None, "tags": None, "meta": None, "ok": False},
    ]
    (path := tmp_path / "a.jsonl").write_bytes(encode(rows, "jsonl"))
    assert_rows_of(load(path))
    assert next(iter(rs.resumable(load(path))))["when"] == datetime(2020, 1, 2, 3, 4, 5)


def test_json_features(tmp_path):
    rows = [
        {"x": 0.1, "label": "dog", "n": 3, "s": 7, "v": [1, 2]},
        {"x": 1, "label": "cat", "n": 4.0, "s": 8, "v": [3, 4]},
    ]
    (path := tmp_path / "a.jsonl").write_bytes(encode(rows, "jsonl"))
    features = Features(
        x=Value("float32"),
        label=ClassLabel(names=["cat", "dog"]),
        n=Value("int8"),
        s=Value("string"),
        v=List(Value("int32"), length=2),
        absent=Value("string"),
    )
    assert_rows_of(load(path, features=features))


@pytest.mark.skipif(not NEW_DATASETS, reason="the Json feature is new")
def test_json_mixed_types(tmp_path):
    rows = [{"v": 1, "m": [{"a": 1}], "o": {"p": {"x": 1}}}, {"v": "x", "m": [{"b": "y"}], "o": {"p": [2]}}, {"v": [2]}]
    (path := tmp_path / "a.jsonl").write_bytes(encode(rows, "jsonl"))
    assert_rows_of(load(path))


def test_a_value_does_not_depend_on_its_neighbours(tmp_path, small_reads):
    small_reads(16)
    (path := tmp_path / "a.jsonl").write_bytes(encode([{"s": "word"}] + [{"s": "2020-01-01"}] * 5, "jsonl"))
    assert [row["s"] for row in assert_resumes(lambda: rs.resumable(load(path)))] == ["word"] + ["2020-01-01"] * 5
    (path := tmp_path / "a.csv").write_text("s\nword\n" + "00005\n" * 5)
    assert [row["s"] for row in assert_resumes(lambda: rs.resumable(load(path)))] == ["word"] + ["00005"] * 5


CSV = 'id,x,flag,text,gaps\n1,0.1,True,"a, ""b""\nc",1\n2,1e3,False,NA,\n\n3,,True,5" nail,3\n'


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CSV, {}),
        (CSV, {"usecols": ["id", "text"]}),
        (CSV, {"keep_default_na": False, "na_values": [""]}),
        (CSV, {"features": Features(text=Value("string"), id=Value("int32"), x=Value("float32"))}),
        (CSV.replace(",", ";"), {"sep": ";"}),
        (CSV.replace(",", "\t"), {"delimiter": "\t"}),
        ("title\n" + CSV, {"skiprows": 1}),
        ("title\n\n" + CSV, {"header": 1}),
        ("1,a\n2,b\n", {"column_names": ["n", "s"]}),
        ("1,a\n2,b", {"header": None}),
        ("a,a,\n1,2,x\n", {}),
        ("a;b\n1,5;x\n2,5;y\n", {"sep": ";", "decimal": ","}),
        ('a\tb\n"1\tx\n2"\ty\n', {"sep": "\t", "quoting": 3}),
        ('a,b\n"x\\"\ny",1\nz\\,w,2\n', {"escapechar": "\\"}),
        ('a,b\n1, "x\ny"\n2, z\n', {"skipinitialspace": True}),
        ("a,b\n1,yes\n2,no\n", {"true_values": ["yes"], "false_values": ["no"]}),
        ("a,b\n1,x\n2\n", {}),
        ("a,l\n1,dog\n2,cat\n", {"features": Features(a=Value("int64"), l=ClassLabel(names=["cat", "dog"]))}),
    ],
)
def test_csv_options(tmp_path, content, options, small_reads):
    small_reads()
    (path := tmp_path / "a.csv").write_text(content)
    assert "REPLAYS" not in rs.resumable(load(path, **options)).explain()
    assert_rows_of(load(path, **options))


def test_text_options(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("un\r\n\ndeux é\rtrois".encode("latin-1"))
    assert_rows_of(load(path, encoding="latin-1", keep_linebreaks=True))
    assert_rows_of(load(path, encoding_errors="replace", features=Features(line=Value("large_string"))))


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ["text"]},
        {"columns": ["text", "id"]},
        {"filters": [("id", ">=", 10), ("id", "!=", 13)]},
        {"columns": ["text"], "filters": pc.field("id") < 7},
        {"features": Features(id=Value("float32"), text=Value("large_string"))},
    ],
    ids=str,
)
def test_parquet_options(tmp_path, options):
    assert_rows_of(load(write_shards(tmp_path, "parquet", [9, 14]), **options))


def test_arrow_dictionaries_in_force(tmp_path):
    batches = [pa.record_batch({"s": pa.array(words).dictionary_encode()}) for words in ("aab", "ccd", "cdde", "xy")]
    for deltas in (False, True):
        options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
        with pa.ipc.new_stream(str(path := tmp_path / f"{deltas}.arrow"), batches[0].schema, options=options) as writer:
            for batch in batches:
                writer.write_batch(batch)
        dataset = load(path, features=Features(s=Value("string")))
        assert "".join(row["s"] for row in assert_resumes(lambda d=dataset: rs.resumable(d))) == "aabccdcddexy"


def test_arrow_files_written_by_datasets(tmp_path):
    datasets.Dataset.from_list(make_rows(30)).save_to_disk(tmp_path, num_shards=2)
    assert_rows_of(load(sorted(tmp_path.glob("*.arrow"))))


def zipped(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.json", json.dumps(make_rows(7), indent=1).encode(), {}),
        ("a.json", json.dumps({"data": make_rows(7)}).encode(), {"field": "data"}),
        ("a.txt", b"one\ntwo\n\nthree\n\nfour", {"sample_by": "paragraph"}),
        ("a.csv", b"a,b\n# note\n1,2\n3,4\n", {"comment": "#"}),
        ("a.jsonl.zip", zipped({f"{i}.jsonl": encode(make_rows(3, 3 * i), "jsonl") for i in range(2)}), {}),
    ],
    ids=["array", "field", "paragraph", "comment", "zip"],
)
@replays_a_shard
@shares_files
def test_what_has_no_reader_replays_and_says_so(tmp_path, name, content, options):
    (path := tmp_path / name).write_bytes(content)
    dataset = load(path, **options)
    with pytest.warns(rs.ResumableWarning, match="REPLAYS"):
        assert "REPLAYS" in rs.resumable(dataset).explain()
    assert_rows_of(dataset)
    assert len(list(rs.resumable(dataset, lanes=3))) == len(list(dataset))
