"""`stream.fetch`. The oracle is `datasets`: the row behind the n-th origin of a stream is its n-th row."""

import csv
import gzip
import io
import json
import random
import tarfile
import zipfile
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import resumable_streams as rs
from tests.support.data import COMPRESSED, FORMATS, encode, large_rows, load, make_rows, through_json, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:Exact, but not immediate")


def origins_of(dataset, **options):
    return [row["origin"] for row in rs.resumable(dataset, origin_column="origin", **options)]


def assert_fetches(dataset, expected=None):
    """All rows at once, in another order and with repeats, and some alone. The stream has no `origin_column`."""
    origins, expected = through_json(origins_of(dataset)), list(dataset) if expected is None else expected
    assert len(origins) == len(expected) > 1
    stream, picks = rs.resumable(dataset), random.Random(0).choices(range(len(origins)), k=3 * len(origins))
    assert stream.fetch([origins[pick] for pick in picks]) == [expected[pick] for pick in picks]
    for pick in {0, *picks[:3], len(origins) - 1}:
        assert stream.fetch(origins[pick]) == expected[pick]
    return stream, origins


def assert_no_row(stream, origin, **changes):
    with pytest.raises(rs.ResumableError, match="is not a row's"):
        stream.fetch({**origin, **changes})


@pytest.mark.parametrize("kind", FORMATS + COMPRESSED)
def test_every_format(tmp_path, kind):
    stream, origins = assert_fetches(load(write_shards(tmp_path, kind, [11, 6])))
    assert_no_row(stream, origins[-1], offset=origins[-1]["offset"] + 1)
    assert_no_row(stream, origins[-1], offset=1 << 40)
    assert_no_row(stream, origins[-1], batch=1000)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.json", json.dumps(make_rows(9)).encode(), {}),
        ("a.json", json.dumps({"data": make_rows(9)}).encode(), {"field": "data"}),
        ("a.jsonl", b"\xef\xbb\xbf" + encode(make_rows(9), "jsonl"), {}),
        ("a.txt", b"one\ntwo\n\nthree\n\nfour", {"sample_by": "paragraph"}),
        ("a.txt", b"one\r\n\r\nthree\rfour", {}),
        ("a.txt", "é\nü\nß\n".encode("latin-1"), {"encoding": "latin-1"}),
        ("a.csv", b"title\na;b\n1;x\n\n2;y\n", {"sep": ";", "skiprows": 1}),
        ("a.csv", b"a,b\n#no\n1,x\n2,y\n", {"comment": "#"}),
        ("a.parquet", encode(make_rows(20), "parquet"), {"filters": [("id", ">", 5)], "columns": ["id"]}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_options_and_variants(tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content)
    assert_fetches(load(tmp_path / name, **options))


def test_a_name_that_hides_the_compression(tmp_path):
    (tmp_path / "a.txt").write_bytes(gzip.compress(b"row\n" * 999 + b"last\n"))
    assert_fetches(load(tmp_path / "a.txt"), [{"text": "row"}] * 999 + [{"text": "last"}])


def test_whole_files_as_rows_and_row_groups_as_shards(tmp_path):
    assert_fetches(load(write_shards(tmp_path, "txt", [3, 4]), sample_by="document"))
    dataset = load(write_shards(tmp_path, "parquet", [13]))
    assert_fetches(dataset.reshard() if hasattr(dataset, "reshard") else dataset)


def test_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jsonl", encode(make_rows(5), "jsonl"))
        archive.writestr("b.jsonl", encode(make_rows(5, 5), "jsonl"))
    assert_fetches(load(tmp_path / "a.zip", "json"))
    stream = rs.resumable(load([f"zip://{name}.jsonl::{tmp_path}/a.zip" for name in "ab"], "json"), lanes=2)
    documents = stream.documents(None, step=2, global_batch=2)
    assert sorted(each.row["id"] for each in documents) == [1, 6]
    with pytest.raises(rs.ResumableError, match="as the files in an archive do"):
        stream.fetch(documents[0].origin)


def test_whole_rows_come_back_decoded(tmp_path):
    image = pytest.importorskip("PIL.Image")
    features = datasets.Features({"id": datasets.Value("int64"), "image": datasets.Image()})
    images = [image.new("L", (2, 2), shade) for shade in range(4)]
    datasets.Dataset.from_dict({"id": range(4), "image": images}, features).to_parquet(tmp_path / "a.parquet")
    dataset = load(tmp_path / "a.parquet")
    origins = origins_of(dataset)
    for stream in (rs.resumable(dataset.select_columns("id")), rs.resumable(dataset).select_columns("id")):
        assert [row["image"].getpixel((0, 0)) for row in stream.fetch(origins)] == [0, 1, 2, 3]
    assert_fetches(dataset.cast_column("image", datasets.Image(decode=False)).shuffle(seed=0, buffer_size=1))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrow", "tar"])
def test_rows_are_the_sources_whatever_the_stages_do(tmp_path, kind):
    dataset = load(write_shards(tmp_path, kind, [7]))
    stream = rs.resumable(dataset.select_columns("id").map(lambda row: {"id": 0}), origin_column="origin")
    assert stream.fetch([row["origin"] for row in stream]) == list(dataset)


@pytest.mark.filterwarnings("ignore:on_bad_row")
def test_damage_spoils_only_its_own_row_and_column(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"id": 0, "x": "a"}\n{"id": 1, "x": "\xff"}\n{"id": 2,\n{"id": 3, "x": "b"}\n')
    features = datasets.Features({"id": datasets.Value("int64"), "x": datasets.Value("string")})
    dataset = load(tmp_path / "a.jsonl", features=features).select_columns("id")
    stream, origins = rs.resumable(dataset), origins_of(dataset, on_bad_row="skip")
    assert stream.fetch(origins[::2]) == [{"id": 0, "x": "a"}, {"id": 3, "x": "b"}]
    with pytest.warns(rs.ResumableWarning, match="damaged in a column"):
        assert stream.fetch(origins[1]) == {"id": 1, "x": None}
    with pytest.raises(rs.BadDataError, match="byte 40: the record is damaged"):
        stream.fetch({**origins[0], "offset": 40})


def test_the_result_has_the_shape_of_the_origins(tmp_path):
    dataset = load(write_shards(tmp_path, "arrow", [40]))
    rows, stream = list(dataset), rs.resumable(dataset, origin_column="origin")
    collated = next(iter(torch.utils.data.DataLoader(stream, batch_size=6)))["origin"]
    assert stream.fetch(collated) == rows[:6]
    assert stream.fetch([]) == []
    packed = stream.map(lambda row: {"input_ids": [row["id"]] * 3}).pack(8)
    batch = next(iter(rs.ResumableLoader(packed, batch_size=2)))
    expected = [[rows[each] for each in np.unique(tokens)] for tokens in batch["input_ids"]]
    assert packed.fetch(batch["origin"]) == packed.fetch(through_json(batch["origin"])) == expected
    first, again = stream.fetch([batch["origin"][0][0]] * 2)
    assert first == again and first is not again


def test_sources_that_are_combined(tmp_path):
    a, b = load(write_shards(tmp_path, "jsonl", [6, 6])), load(write_shards(tmp_path, "parquet", [9], start=100))
    table = datasets.Dataset.from_list(make_rows(5, 200))
    by_id = {row["id"]: row for source in (a, b, table) for row in source}
    sources = {"a": rs.resumable(a, origin_column="origin"), "b": b.shuffle(seed=0), "c": table}
    combined = [
        datasets.interleave_datasets([a, b], [0.5, 0.5], seed=0),
        datasets.concatenate_datasets([a.skip(3), b, a.take(3)]).repeat(2),
    ]
    streams = [rs.resumable(each, lanes=2, origin_column="origin") for each in combined]
    for stream in [*streams, rs.mix(sources, dict.fromkeys(sources, 1), max_epochs=2)]:
        rows = list(stream)
        assert stream.fetch([row["origin"] for row in rows]) == [by_id[row["id"]] for row in rows]


def test_the_position_stays(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [30])).shuffle(seed=0, buffer_size=4)
    stream = rs.resumable(dataset, origin_column="origin")
    expected, rows = list(stream), iter(stream)
    head, state = list(islice(rows, 5)), stream.state_dict()
    assert stream.fetch(head[0]["origin"])["id"] == head[0]["id"]
    assert stream.state_dict() == state
    assert head + list(rows) == expected


class Counting:
    def __init__(self):
        self.at, self.step = 0, 1

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield {"id": self.at * self.step}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class ByEpoch(Counting):
    def set_epoch(self, epoch):
        self.step = epoch + 1


def test_data_that_is_no_file():
    stream, origins = assert_fetches(datasets.Dataset.from_list(make_rows(7)))
    assert_no_row(stream, origins[0], offset=7)
    assert_fetches(make_rows(7))
    assert_fetches(Counting(), list(Counting()))

    def rows(starts):
        yield from (row for start in starts for row in make_rows(20, start))

    assert_fetches(datasets.IterableDataset.from_generator(rows, gen_kwargs={"starts": [0, 100]}))


def test_rows_that_depend_on_the_pass_are_refused():
    for source in (ByEpoch(), datasets.IterableDataset.from_generator(lambda: iter([{"x": random.random()}]))):
        with pytest.raises(rs.ResumableError, match="other random numbers or in another epoch"):
            rs.resumable(source).fetch(origins_of(source)[0])


def test_an_origin_that_fits_two_sources_is_refused(tmp_path):
    (path,) = write_shards(tmp_path, "jsonl", [3])
    for a, b in [(load(path), load(path, "text")), (make_rows(3), make_rows(3, 10))]:
        stream, origin = rs.mix({"a": a, "b": b}, {"a": 1, "b": 1}), origins_of(a)[1]
        with pytest.raises(rs.ResumableError, match=r"several different rows. Pass source= with one of \['a', 'b'\]"):
            stream.fetch(origin)
        assert [stream.fetch(origin, source=name) for name in "ab"] == [list(a)[1], list(b)[1]]
    with pytest.raises(ValueError, match="has the sources"):
        stream.fetch(origin, source="c")
    with pytest.raises(rs.ResumableError, match="several different rows"):
        rs.mix({"a": [object()], "b": [object()]}, {"a": 1, "b": 1}).fetch({"file": "", "offset": 0})


def test_what_is_no_origin_of_this_stream(tmp_path):
    (path,) = write_shards(tmp_path, "jsonl", [3])
    stream = rs.resumable(load(path))
    for origin, message in [
        ({"file": "/elsewhere/part-000.jsonl", "offset": 0}, f"not among this stream's files. It has {path}"),
        ({"file": "", "offset": 0}, "map-style data, and this stream has none"),
        ({"file": path, "offset": -1}, "is no origin"),
        ({"file": path, "offset": 0.0}, "is no origin"),
        ({"file": [path], "offset": [0, 1]}, "is no origin"),
        ({"id": 0}, "is no origin"),
        (path, "is no origin"),
    ]:
        with pytest.raises(rs.ResumableError, match=message):
            stream.fetch([origin])


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrow", "tar", "jsonl.gz"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_file_that_has_changed_or_is_gone(tmp_path, server, kind, is_remote):
    paths = write_shards(tmp_path, kind, [9, 9])
    dataset = load(server.urls(paths) if is_remote else paths)
    stream, origins = rs.resumable(dataset), origins_of(dataset)
    write_shards(tmp_path, kind, [90], start=100)
    Path(paths[1]).unlink()
    for origin in (origins[3], origins[-1]):
        with pytest.raises(rs.DataChangedError, match=r"part-00\d\S+ has changed or is gone.*Restore the file as"):
            stream.fetch(origin)


def test_fetching_in_the_middle_of_a_run_with_workers(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [20, 20]))
    stream = rs.resumable(dataset.shuffle(seed=0, buffer_size=4), lanes=2, origin_column="origin")
    with rs.ResumableLoader(stream, 4, num_workers=2) as loader:
        pairs = [(batch["id"].tolist(), stream.fetch(batch["origin"])) for batch in loader]
    assert all(rows == [make_rows(40)[each] for each in batch] for batch, rows in pairs)
    assert sorted(each for batch, _ in pairs for each in batch) == list(range(40))


def test_a_json_object_inside_a_record_is_no_row(tmp_path):
    record = b'{"id": %d, "parts": [\n{"id": -1}\n]}'
    (tmp_path / "a.jsonl").write_bytes(data := b"".join(record % i + b" \n"[i % 2 :][:1] for i in range(300)))
    stream, origins = assert_fetches(load(tmp_path / "a.jsonl"), [{"id": i, "parts": [{"id": -1}]} for i in range(300)])
    assert_no_row(stream, origins[0], offset=data.rindex(b'{"id": -1}'))


@pytest.mark.parametrize(
    ("value", "options"),
    [
        ("x\n7,inside\n" * 200, {}),
        ("x\n7,inside\n" * 200 + ",", {}),
        ("x\n7,inside\n" * 200, {"quoting": csv.QUOTE_NONE, "escapechar": "\\"}),
        ("7,inside\n" * 40_000, {}),
    ],
    ids=["lines", "the closing quote looks like an opening one", "escaped", "a table inside a value"],
)
def test_a_line_inside_a_csv_value_is_no_row(tmp_path, value, options):
    rows, text = [{"id": i, "text": value} for i in range(2 + 700_000 // len(value))], io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows([("id", "text"), *(row.values() for row in rows)])
    (tmp_path / "a.csv").write_text(text.getvalue())
    dataset = load(tmp_path / "a.csv", **options)
    stream, origins = rs.resumable(dataset), origins_of(dataset)
    assert [stream.fetch(origin) for origin in origins[-2:]] == rows[-2:]
    assert_no_row(stream, origins[0], offset=text.getvalue().rindex("\n7") + 1)


def test_a_member_inside_a_tar_sample_is_no_row(tmp_path):
    inner = encode(make_rows(3), "tar")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for i in range(30):
            key = f"{'long' * 30}{i}"  # the names differ only in their extended headers
            for name, content in [(f"{key}.txt", b"%d" % i), (f".hidden{i}", b""), (f"{key}.bin", inner)]:
                (member := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    dataset = load(tmp_path / "a.tar")
    stream, origins = rs.resumable(dataset), origins_of(dataset)
    assert [stream.fetch(origin)["txt"] for origin in origins] == [str(i) for i in range(30)]
    for offset in range(origins[-2]["offset"] + 512, origins[-1]["offset"], 512):
        assert_no_row(stream, origins[0], offset=offset)


def test_an_arrow_stream_whose_dictionary_changes(tmp_path):
    batches = [pa.record_batch({"x": pa.array([f"{i}a", f"{i}b"]).dictionary_encode()}) for i in range(4)]
    with pa.ipc.new_stream(tmp_path / "a.arrow", batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    assert_fetches(load(tmp_path / "a.arrow"), [row for batch in batches for row in batch.to_pylist()])


def test_a_remote_arrow_stream_of_small_batches_takes_few_requests(tmp_path, server):
    (url,) = server.urls(write_shards(tmp_path, "arrow", [600], group=2))
    stream = rs.resumable(load(url))
    server.reset()
    assert stream.fetch([{"file": url, "batch": batch, "offset": 1} for batch in (1, 299)]) == make_rows(600)[3::596]
    assert len(server.requests) < 100


@pytest.mark.parametrize("kind", FORMATS)
def test_a_few_rows_of_a_large_remote_file_cost_few_bytes(tmp_path, server, kind, caplog):
    (path,) = write_shards(tmp_path, kind, [400], rows=large_rows, group=10)
    (url,), rows = server.urls([path]), list(rs.resumable(load(path), origin_column="origin"))
    origins = [{**row.pop("origin"), "file": url} for row in rows]
    stream = rs.resumable(load(url))
    assert stream.fetch(origins[0])["text"] == rows[0]["text"]  # this infers the types, once
    server.reset()
    assert [row["text"] for row in stream.fetch(origins[399::-200])] == [row["text"] for row in rows[399::-200]]
    assert server.settle() < 1_300_000 and not caplog.records  # of 8 MB


def test_a_large_row_group_is_entered_at_a_page(tmp_path, server):
    rows = large_rows(400)
    options = {"write_page_index": True, "use_dictionary": False, "write_batch_size": 8, "data_page_size": 100_000}
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", **options)
    (url,) = server.urls([tmp_path / "a.parquet"])
    stream = rs.resumable(load(url))
    server.reset()
    assert stream.fetch({"file": url, "offset": 350}) == rows[350]
    assert server.settle() < 1_300_000


def test_a_compressed_file_is_read_once_and_the_log_says_so(tmp_path, server, caplog, monkeypatch):
    monkeypatch.setattr("resumable_streams.sources.files.seeking._LARGE_FILE", 1 << 20)
    (path,) = write_shards(tmp_path, "txt.zst", [200], rows=large_rows)
    (url,) = server.urls([path])
    stream, origins = rs.resumable(load(url)), [{**origin, "file": url} for origin in origins_of(load(path))]
    server.reset()
    assert stream.fetch(origins[::-40]) == [{"text": row["text"]} for row in large_rows(200)[::-40]]
    assert server.settle() < 1.2 * (tmp_path / path).stat().st_size
    assert caplog.text.count("is read from its start, once, for 5 rows") == 1
