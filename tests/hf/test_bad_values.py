"""A value that fails above the reader is a bad row like any other: named, or skipped, counted and resumed."""

import io
import tarfile
import warnings
from itertools import islice

import datasets
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Features, Value, interleave_datasets

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import NEW_DATASETS, encode, load, make_rows, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:.*more than 1%", "ignore:To copy construct")
NUMBERS = Features(id=Value("int64"), v=Value("int64"))
BAD = 7


def picture(number):
    PIL.Image.new("L", (3, 2), number).save(sink := io.BytesIO(), "png")
    return sink.getvalue()[: 40 if number == BAD else None]


def in_jsonl(folder, good, bad):
    rows = [{"id": i, "v": bad if i == BAD else good} for i in range(10)]
    (folder / "a.jsonl").write_bytes(encode(rows[:5], "jsonl"))
    (path := folder / "b.jsonl").write_bytes(encode(rows[5:], "jsonl"))
    return load([folder / "a.jsonl", path]), path, f"byte {len(encode(rows[5:BAD], 'jsonl'))}"


def images_in_parquet(folder):
    rows = [{"id": i, "v": {"bytes": picture(i), "path": None}} for i in range(10)]
    schema = Features(id=Value("int64"), v=datasets.Image()).arrow_schema
    pq.write_table(pa.Table.from_pylist(rows, schema), path := folder / "a.parquet")
    return load(path), path, f"row {BAD}"


def images_in_tar(folder):
    with tarfile.open(path := folder / "a.tar", "w") as archive:
        for number in range(10):
            for suffix, data in (("id", b"%d" % number), ("png", picture(number))):
                info = tarfile.TarInfo(f"{number}.{suffix}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return load(path), path, f"byte {BAD * 2048:,}"


def strings(folder):
    return in_jsonl(folder, "1", "one")


def with_other(dataset, folder):
    (path := folder / "other.jsonl").write_bytes(encode([{"id": -1, "v": 0}] * 20, "jsonl"))
    return interleave_datasets([dataset, load(path)]).filter(lambda row: row["id"] >= 0)


CASES = {
    "cast": (strings, lambda dataset, _: dataset.cast(NUMBERS)),
    "cast, then a map": (strings, lambda dataset, _: dataset.cast(NUMBERS).map(dict)),
    "cast after a map": (strings, lambda dataset, _: dataset.map(dict).cast(NUMBERS)),
    "cast under a format": (strings, lambda dataset, _: dataset.cast(NUMBERS).with_format("torch")),
    "cast to a narrow type": (
        lambda folder: in_jsonl(folder, 1, 300),
        lambda dataset, _: dataset.cast(Features(id=Value("int64"), v=Value("int8"))),
    ),
    "label": (strings, lambda dataset, _: dataset.cast(Features(id=Value("int64"), v=ClassLabel(names=["1"])))),
    "table format": (lambda folder: in_jsonl(folder, [1], [1, "a"]), lambda dataset, _: dataset.with_format("arrow")),
    "image": (images_in_parquet, lambda dataset, _: dataset),
    "image under a format": (images_in_parquet, lambda dataset, _: dataset.with_format("numpy")),
    "image in threads": (images_in_parquet, lambda dataset, _: dataset.decode(num_threads=2).take(100)),
    "image in tar": (images_in_tar, lambda dataset, _: dataset),
}
if NEW_DATASETS:  # before, JSON had no features, so a cast in a mix could not be told from a guess
    CASES["cast in a mix"] = (strings, lambda dataset, folder: with_other(dataset.cast(NUMBERS), folder))
    CASES["batched map of tables"] = (
        lambda folder: in_jsonl(folder, 1, "one"),
        lambda dataset, _: dataset.with_format("arrow").map(lambda table: table, batched=True, batch_size=1),
    )


def numbers(rows):
    return [int(row["id"][0].as_py() if isinstance(row, pa.Table) else row["id"]) for row in rows]


@pytest.mark.parametrize("name", CASES)
def test_a_bad_value(tmp_path, name):
    write, change = CASES[name]
    source, path, place = write(tmp_path)
    dataset, column = change(source, tmp_path), "png" if "tar" in name else "v"
    stream, seen = rs.resumable(dataset), []
    with pytest.raises(rs.BadDataError, match='on_bad_row="skip"') as raised:
        for row in stream:
            seen.append(row)
    assert f"{path}, {place}, column {column!r}" in str(raised.value)
    assert (raised.value.file, raised.value.column) == (str(path), column)

    good = [number for number in range(10) if number != BAD]
    skipping = rs.resumable(dataset, on_bad_row="skip")
    skipping.load_state_dict(stream.state_dict())
    assert numbers([*seen, *skipping]) == good and skipping.progress().bad_rows == 1
    assert numbers(assert_resumes(lambda: rs.resumable(dataset, on_bad_row="skip"))) == good


def test_skipped_values_are_counted_once_across_resumes_and_loader_skips(tmp_path):
    rows = [{"id": i, "v": "x" if i % 10 == 3 else "1"} for i in range(100)]
    (path := tmp_path / "a.jsonl").write_bytes(encode(rows, "jsonl"))
    dataset = load(path).shuffle(seed=0, buffer_size=16).cast(NUMBERS).map(dict)

    def make():
        return rs.ResumableLoader(rs.resumable(dataset, lanes=2, on_bad_row="skip"), 5, collate_fn=numbers)

    expected, loader = list(make()), make()
    assert loader.skip(4) == 4 and list(islice(loader, 5)) == expected[4:9]
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == expected[9:] and resumed.progress().bad_rows == 10


def test_a_failure_of_the_machine_is_not_skipped(tmp_path, monkeypatch):
    def out_of_memory(*_, **__):
        raise MemoryError

    monkeypatch.setattr(PIL.Image, "open", out_of_memory)
    with pytest.raises(MemoryError):
        list(rs.resumable(images_in_parquet(tmp_path)[0], on_bad_row="skip"))


def skip_warnings(dataset, lanes=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(rs.resumable(dataset, lanes=lanes, on_bad_row="skip"))
    return [str(each.message) for each in caught if "more than 1%" in str(each.message)]


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("where", ["reader", "cast"])
def test_skipping_warns_past_one_percent_of_a_source(tmp_path, where, lanes):
    def with_bad(is_bad):
        rows = [{"id": i, "v": "x" if is_bad(i) else "1"} for i in range(3000)]
        (path := tmp_path / "a.jsonl").write_bytes(encode(rows, "jsonl"))
        return load(path, features=NUMBERS) if where == "reader" else load(path).cast(NUMBERS)

    assert skip_warnings(with_bad(lambda i: i < 25), lanes) == []
    assert 1 <= len(found := skip_warnings(with_bad(lambda i: i % 50 == 0), lanes)) <= 2
    assert str(tmp_path) in found[0]


def test_skipping_warns_past_one_percent_of_the_files(tmp_path):
    paths = write_shards(tmp_path, "jsonl.gz", [5] * 150, rows=make_rows)
    dataset = load(paths)
    for damaged, count in ((1, 0), (2, 1)):
        (tmp_path / paths[damaged]).write_bytes(encode(make_rows(5), "jsonl.gz")[:40])
        assert len(skip_warnings(dataset)) == count
