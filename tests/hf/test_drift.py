"""Corpora whose keys and types drift give every row, with the values that the files have."""

import json
import zipfile

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import Features, Value, concatenate_datasets, interleave_datasets

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.corpora import essence, write_corpus
from tests.support.data import encode, load, make_rows, write_shards

STOPS = [7, 33, 59]


@pytest.fixture(params=["dclm", "dolma", "fineweb"])
def corpus(request, tmp_path):
    return write_corpus(tmp_path, request.param, files=5, rows_per_file=12)


def rows_of(dataset, lanes=1):
    return assert_resumes(lambda: rs.resumable(dataset, lanes=lanes), stops=STOPS)


def by_text(rows):
    return sorted(map(essence, rows), key=lambda row: row["text"])


def only(rows, *names):
    return [{name: row.get(name) for name in names} for row in rows]


def test_plain_and_shuffled(corpus):
    paths, rows = corpus
    assert list(map(essence, rows_of(load(paths)))) == list(map(essence, rows))
    assert by_text(rows_of(load(paths).shuffle(seed=0, buffer_size=10), lanes=3)) == by_text(rows)


def test_with_column_changes(corpus):
    paths, rows = corpus
    assert rows_of(load(paths).select_columns("text")) == only(rows, "text")
    removed = next(name for name in rows[0] if name != "text")
    rest = [{name: value for name, value in row.items() if name != removed} for row in rows]
    assert by_text(rows_of(load(paths).remove_columns(removed), lanes=2)) == by_text(rest)
    renamed = rows_of(load(paths).rename_column("text", "body").select_columns("body"))
    assert [row["body"] for row in renamed] == [row["text"] for row in rows]


def test_with_features(corpus):
    paths, rows = corpus
    features = Features(text=Value("string"), url=Value("string"))
    assert rows_of(load(paths, features=features)) == only(rows, "text", "url")


def test_features_leave_out_keys_at_any_depth(tmp_path):
    paths, rows = write_corpus(tmp_path, "dclm", files=4, rows_per_file=5)
    features = Features(text=Value("string"), metadata={"Content-Length": Value("int32")})
    expected = [
        {"text": row["text"], "metadata": {"Content-Length": int(row["metadata"]["Content-Length"])}} for row in rows
    ]
    assert rows_of(load(paths, features=features)) == expected


def plain(value):
    """A formatted value in Python's types, with floats at the precision of a tensor."""
    if isinstance(value, (pa.Table, pd.DataFrame)):
        (value,) = value.to_pylist() if isinstance(value, pa.Table) else value.to_dict("records")
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, list):
        return list(map(plain, value))
    return (None if value != value else float(np.float32(value))) if isinstance(value, float) else value


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("format_type", ["torch", "numpy"])
def test_under_a_tensor_format(corpus, format_type):
    paths, rows = corpus
    dataset = load(paths).with_format(format_type)
    assert by_text(map(plain, rows_of(dataset))) == by_text(map(plain, rows))
    mapped = dataset.map(lambda batch: {"body": batch["text"]}, batched=True, batch_size=7)
    assert [str(row["body"]) for row in rows_of(mapped)] == [row["text"] for row in rows]


@pytest.mark.parametrize("format_type", ["arrow", "pandas"])
def test_under_a_table_format(tmp_path, format_type):
    rows = [{"id": 0, "v": 1, "meta": {"a": 1}}], [{"id": 1, "v": 0.5, "meta": {"a": 1, "b": "x"}, "late": True}]
    for number, own in enumerate(rows):
        (tmp_path / f"{number}.jsonl").write_bytes(encode(own, "jsonl"))
    found = rs.resumable(load(sorted(tmp_path.iterdir())).with_format(format_type))
    assert list(map(plain, found)) == [*rows[0], *rows[1]]


@pytest.mark.parametrize("after_a_map", [False, True])
@pytest.mark.parametrize("combine", [interleave_datasets, concatenate_datasets])
def test_in_a_mix(corpus, tmp_path, combine, after_a_map):
    paths, rows = corpus
    others = [{"text": f"other {i}", "kind": None if i < 30 else "late"} for i in range(len(rows))]
    for number in (0, 1):
        (tmp_path / f"other-{number}.jsonl").write_bytes(encode(others[30 * number :][:30], "jsonl"))
    sources = [load(paths), load(sorted(tmp_path.glob("other-*")))]
    mixed = combine([source.map(dict) for source in sources] if after_a_map else sources)
    # In turn, the mix ends with the first source's last row.
    expected = rows + others[: -1 if combine is interleave_datasets else None]
    found = rows_of(mixed)
    assert sorted(row["text"] for row in found) == sorted(row["text"] for row in expected)
    if not after_a_map and sources[0].features:  # otherwise a guess cannot be told from a cast, and 5 may become "5"
        assert by_text(found) == by_text(expected)
    assert [row["kind"] for row in found].count("late") == len(expected) - len(rows) - 30
    assert by_text(rows_of(mixed.select_columns("text"))) == by_text(only(expected, "text"))


@pytest.mark.parametrize(
    ("head", "later"),
    [
        (1, [0.5, "007", True, [1], {"a": 1}, 10**30]),
        ("a", [5, 2.5, False, ["a"], {"a": 1}]),
        (None, [1, "a", [{"b": None}]]),
        ([1], [["a"], [[1]], "ab", [0.5]]),
        ({"a": [{"b": 1}]}, [{"a": [{"b": "x", "c": 2}], "d": 1}, {"a": {"b": 1}}, [1]]),
        ("2020-01-02T03:04:05", ["soon", "2020-01-02T03:04:05.25", "2020-13-45", 7]),
    ],
)
def test_a_later_type_comes_through_as_the_file_has_it(tmp_path, head, later):
    (tmp_path / "0.jsonl").write_bytes(encode([{"v": head}], "jsonl"))
    (tmp_path / "1.jsonl").write_bytes(encode([{"v": value} for value in later], "jsonl"))
    found = [row["v"] for row in rs.resumable(load(sorted(tmp_path.iterdir())))][1:]
    assert json.dumps(found) == json.dumps(later)


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="the Json feature is new")
def test_a_column_of_mixed_types_keeps_its_values(tmp_path):
    values = [1, "1", 0.1234567890123456, {"a": [10**30]}, "null"]
    (path := tmp_path / "a.jsonl").write_bytes(encode([{"v": value} for value in values[:3]], "jsonl"))
    (later := tmp_path / "b.jsonl").write_bytes(encode([{"v": value} for value in values[3:]], "jsonl"))
    assert [row["v"] for row in rs.resumable(load([path, later]))] == values


@pytest.mark.parametrize(
    "choose",
    [
        lambda dataset: dataset.select_columns("id"),
        lambda dataset: dataset.remove_columns("text"),
        lambda dataset: dataset.filter(lambda number: True, input_columns="id").repeat(1).select_columns("id"),
        lambda dataset: dataset.map(lambda number: {}, input_columns="id", remove_columns="text"),
    ],
)
@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("jsonl", b'{"id": 2, "text": "\xff"}\n{"id": 3, "text": "words"}\n{"text": [NaN, "\xff"], "id": 4}\n'),
        ("csv", b"id,text\n2,\xff\n3,words\n4,\n"),
    ],
)
def test_a_column_that_is_not_wanted_is_not_checked(tmp_path, kind, lines, choose):
    (first := tmp_path / f"a.{kind}").write_bytes(encode([{"id": i, "text": i} for i in range(2)], kind))
    (second := tmp_path / f"b.{kind}").write_bytes(lines)
    dataset = load([first, second], features=Features(id=Value("int64"), text=Value("int64")))
    assert list(rs.resumable(choose(dataset))) == [{"id": i} for i in range(5)]
    with pytest.raises(rs.BadDataError, match="column 'text'"):
        list(rs.resumable(dataset))


@pytest.mark.filterwarnings("ignore:.*REPLAYS")
def test_files_that_are_replayed_may_drift_too(tmp_path):
    (first,) = write_shards(tmp_path, "jsonl", [3])
    later = [{"id": 3.5, "text": "x", "late": 1}]
    (array := tmp_path / "b.json").write_text(json.dumps(later))
    assert list(rs.resumable(load([first, array]))) == make_rows(3) + later
    with zipfile.ZipFile(archive := tmp_path / "c.jsonl.zip", "w") as members:
        members.writestr("0.jsonl", encode(later, "jsonl"))
    assert list(rs.resumable(load(archive, features=Features(text=Value("string"))))) == [{"text": "x"}]


def test_a_formatted_value_does_not_depend_on_its_neighbours(tmp_path):
    (path := tmp_path / "a.csv").write_text("n,v\n" + "1,1\n" * 10_000 + "2,3\n4,0.5\n5,\n6,7\n")
    dataset = load(path).skip(10_000).with_format("numpy")
    rows = assert_resumes(lambda: rs.resumable(dataset))
    assert [str(row["v"]) for row in rows] == ["3", "0.5", "None", "7"]
