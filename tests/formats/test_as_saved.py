"""Files as people and their tools save them."""

import gc
import io
import json
import struct
import subprocess
import tarfile
import zipfile

import datasets
import pytest

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import compress, encode, load, make_rows, write_shards
from tests.support.marks import skips_over_1_percent

pytestmark = pytest.mark.filterwarnings("ignore:Exact, but not immediate")
TABLE = 'id,text,score\n1,"one, two",5\n2,three,6\n'


@pytest.mark.parametrize("replays", [{}, {"comment": "#"}], ids=["seeks", "replays"])
@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        ("id;text;score\n1;one two;5\n", {"sep": ";"}),
        ("id\ttext\tscore\n1\tone two\t5\n", {"sep": "\t"}),
        ("id;text;score, in EUR\n1;one two;5\n", {"sep": ";"}),
        ("sep=,\n" + TABLE, {"skiprows": 1}),
        ("sep=;\nid;text;score\n1;one two;5\n", {"sep": ";", "skiprows": 1}),
        ("Report,,\n" + TABLE, {"skiprows": 1}),
        ("Details,,Values\n" + TABLE, {"skiprows": 1}),
        ("id, text, score\n1, one two, 5\n", {"skipinitialspace": True}),
    ],
)
def test_a_wrong_header_names_the_argument_that_mends_it(tmp_path, content, remedy, replays):
    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(rs.BadDataError) as raised:
        list(rs.resumable(load(path, **replays), on_bad_row="skip"))
    assert all(f"{name}={value!r}" in str(raised.value) for name, value in remedy.items())
    row = next(iter(rs.resumable(load(path, **remedy, **replays))))
    assert list(row)[:2] == ["id", "text"] and list(row.values()) in ([1, "one two", 5], [1, "one, two", 5])


def test_an_odd_header_can_be_confirmed_and_names_do_not_hide_a_separator(tmp_path):
    (path := tmp_path / "a.csv").write_text("a;b\n1;2\n")
    assert list(rs.resumable(load(path, names=["text"], header=0))) == [{"text": "1;2"}]
    with pytest.raises(rs.BadDataError, match="sep=';'"):
        list(rs.resumable(load(path, names=["a", "b"], header=0)))
    path.write_text(",id,,text\n0,1,,one\n")
    assert list(rs.resumable(load(path, usecols=["id", "text"]))) == [{"id": 1, "text": "one"}]


VALUES = [
    {"answer": 4, "p": 1.5e-12, "more": {"n": 2**62 + 1}},
    {"answer": 'a "b" 1/2', "p": 0.123456789012345, "more": {"n": 0}},
    {"answer": "1", "p": 1e300, "more": None},
] * 200


@pytest.mark.parametrize("form", ["array", "indented, with a mark", "field", "gzip", "zip"])
def test_a_json_array_has_the_values_of_the_file(tmp_path, form):
    path, text, options = tmp_path / "a.json", json.dumps(VALUES), {}
    if form == "field":
        text, options = json.dumps({"version": 1, "data": VALUES}), {"field": "data"}
    path.write_text("\ufeff\n" + json.dumps(VALUES, indent=2) if form.startswith("indented") else text)
    if form == "gzip":
        (path := tmp_path / "a.json.gz").write_bytes(compress(text.encode(), "gz"))
    if form == "zip":
        with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
            archive.writestr("a.json", text)
    if form.startswith("indented"):  # load_dataset fails on it as the first file
        (tmp_path / "0.json").write_text(json.dumps(VALUES))
        path = tmp_path / "*.json"
    dataset = datasets.load_dataset("json", data_files=str(path), split="train", streaming=True, **options)
    stream = rs.resumable(dataset)
    rows = iter(stream)
    found = [next(rows) for _ in range(300)]
    (later := rs.resumable(dataset)).load_state_dict(stream.state_dict())
    assert [*found, *later][-len(VALUES) :] == VALUES


def test_a_json_array_is_typed_as_json_lines_are(tmp_path):
    records = [{"a": 1, "b": {"x": 1}}, {"a": 2.5, "c": "2020-01-01"}, {"b": {"y": [1]}}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    features = datasets.Features({"a": datasets.Value("float32")})
    assert list(rs.resumable(load(tmp_path / "a.json", features=features))) == [{"a": 1.0}, {"a": 2.5}, {"a": None}]
    first, second, _ = rs.resumable(load(tmp_path / "a.json"))
    assert repr(first) == "{'a': 1.0, 'b': {'x': 1, 'y': None}, 'c': None}" and second["c"].year == 2020
    (tmp_path / "a.json").write_text('["one", "two"]')
    assert list(rs.resumable(load(tmp_path / "a.json"))) == [{"text": "one"}, {"text": "two"}]


@skips_over_1_percent
@pytest.mark.parametrize("bad", [None, {"a": 2.5}])
def test_a_bad_record_of_a_json_array_is_one_bad_row(tmp_path, bad):
    good = [{"a": number} for number in range(5)]
    (path := tmp_path / "a.json").write_text(json.dumps([*good, bad, *good]))
    dataset = load(path, features=datasets.Features({"a": datasets.Value("int64")}))
    with pytest.raises(rs.BadDataError, match=r"a\.json, row 5"):
        list(rs.resumable(dataset))
    assert assert_resumes(lambda: rs.resumable(dataset, on_bad_row="skip")) == good * 2
    with pytest.raises(rs.BadDataError, match="no key 'rows'"):
        list(rs.resumable(load(path, field="rows"), on_bad_row="skip"))


@pytest.mark.parametrize(
    ("feature", "lines"), [(datasets.Value("int32"), "1\n0\n"), (datasets.ClassLabel(names=["no", "yes"]), "yes\nno\n")]
)
def test_text_takes_the_type_of_its_feature(tmp_path, feature, lines):
    (path := tmp_path / "a.txt").write_text(lines)
    dataset = load(path, features=datasets.Features({"label": feature}))
    assert assert_resumes(lambda: rs.resumable(dataset)) == list(dataset) == [{"label": 1}, {"label": 0}]
    path.write_text(lines + "perhaps\n")
    with pytest.raises(rs.BadDataError, match=f"byte {len(lines)}, column 'label'"):
        list(rs.resumable(dataset))


@pytest.mark.parametrize("flags", ["-S", "-S --format=pax", "-b1", "-b40", "-b126", "-b2048"])
def test_archives_of_gnu_tar(tmp_path, flags):
    for number in range(3):
        with open(tmp_path / f"{number}.bin", "wb") as file:
            file.write(b"head")
            file.seek(200_000 + number)
            file.write(b"tail")
    subprocess.run(["tar", *flags.split(), "-cf", "a.tar", "0.bin", "1.bin", "2.bin"], cwd=tmp_path, check=True)
    rows = assert_resumes(lambda: rs.resumable(load(tmp_path / "a.tar")))
    assert [row["bin"] for row in rows] == [(tmp_path / f"{number}.bin").read_bytes() for number in range(3)]


def test_a_member_in_capitals_can_be_selected(tmp_path):
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        for name in ("1.BIN", "1.cls"):
            (member := tarfile.TarInfo(name)).size = 1
            archive.addfile(member, io.BytesIO(b"7"))
    dataset = load(path)
    column = next(name for name in dataset.column_names if name.lower() == "bin")
    assert list(rs.resumable(dataset.select_columns(column))) == [{column: b"7"}]
    assert next(iter(rs.resumable(load(path, features=dataset.features))))[column] == b"7"


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("codec", ["lz4", "zst"])
def test_a_skippable_frame_at_the_start(tmp_path, codec, size):
    frame, data = struct.pack("<II", 0x184D2A50, size) + b"m" * size, encode(make_rows(3), f"txt.{codec}")
    (path := tmp_path / f"a.txt.{codec}").write_bytes(frame + data + frame + data)
    assert assert_resumes(lambda: rs.resumable(load(path))) == [{"text": row["text"]} for row in make_rows(3)] * 2


def test_no_parquet_reader_outlives_its_file(tmp_path):
    def readers():
        gc.collect()
        return sum(type(each).__name__ == "ParquetReader" for each in gc.get_objects())

    dataset = load(write_shards(tmp_path, "parquet", [3] * 30, group=10))
    before = readers()
    assert len(list(rs.resumable(dataset))) == 90 and readers() <= before + 2
