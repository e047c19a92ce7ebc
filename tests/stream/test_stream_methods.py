"""The methods that a wrapped stream shares with a stream of `datasets`, against those."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch

import resumable_streams as rs
from resumable_streams.core.equality import same
from resumable_streams.testing import assert_resumes
from tests.support.data import batch_ids, load, text_rows, write_shards
from tests.support.tokens import by_words

CALLS = {
    "nothing": lambda each: each,
    "select": lambda each: each.select_columns("text"),
    "select in another order": lambda each: each.select_columns(["text", "id"]),
    "remove": lambda each: each.remove_columns(["text"]),
    "rename": lambda each: each.rename_column("text", "body"),
    "rename two": lambda each: each.rename_columns({"id": "number", "text": "body"}).select_columns("body"),
    "skip": lambda each: each.skip(7).take(9),
    "batch": lambda each: each.batch(4),
    "whole batches": lambda each: each.batch(4, drop_last_batch=True),
    "torch": lambda each: each.with_format("torch").skip(2),
    "torch, then a map": lambda each: each.with_format("pt").map(lambda row: {"twice": [2 * row["id"].item()]}),
    "torch batches": lambda each: each.select_columns("id").with_format("torch").batch(5),
    "a format and none": lambda each: each.with_format("numpy").with_format(None),
    "map": lambda each: each.map(dict),
}


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("name", CALLS)
def test_a_method_does_what_it_does_in_datasets(tmp_path, name, kind):
    dataset = load(write_shards(tmp_path, kind, [9, 12]))
    expected, stream = CALLS[name](dataset), CALLS[name](rs.resumable(dataset))
    assert same(assert_resumes(lambda: CALLS[name](rs.resumable(dataset)), stops=[1, 3]), list(expected))
    assert stream.features == expected.features
    assert sorted(stream.column_names or ()) == sorted(expected.column_names or ())


@pytest.mark.parametrize("choose", [lambda each: each.select_columns("id"), lambda each: each.remove_columns("text")])
def test_other_columns_are_not_fetched(server, choose):
    dataset = load(server.urls(write_shards(server.root, "parquet", [3000], rows=text_rows, group=1000)))
    stream = choose(rs.resumable(dataset).shuffle(seed=0))
    server.settle(), server.reset()
    assert len(list(stream)) == 3000 and server.settle() < (server.root / "part-000.parquet").stat().st_size / 5


def test_mistakes_are_named(tmp_path):
    dataset = load(write_shards(tmp_path, "parquet", [5]))
    stream = rs.resumable(dataset)
    for call in (stream.select_columns, stream.remove_columns, lambda name: stream.rename_column(name, "other")):
        with pytest.raises(ValueError, match=r"needs the column 'txt', and the stream has \['id', 'text'\]"):
            call("txt")
    for call, message in (
        (lambda: stream.rename_column("id", "text"), "two columns"),
        (lambda: stream.with_format("pandas"), "before wrapping"),
        (lambda: stream.with_format("troch"), "troch"),
        (lambda: rs.resumable(dataset.with_format("torch")).with_format(None), "before wrapping"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(rs.ResumableError, match="Split before you shuffle"):
        stream.shuffle(seed=0).skip(1)


def test_other_methods_say_to_come_before_wrapping():
    stream = rs.resumable([1, 2])
    for name in ("cast_column", "add_column", "shard", "num_shards", "to_pandas"):
        with pytest.raises(AttributeError, match="before wrapping"):
            getattr(stream, name)
    assert not hasattr(stream, "__len__") and list(copy.deepcopy(stream)) == list(pickle.loads(pickle.dumps(stream)))


def test_a_format_stays_on_top_and_leaves_the_state_alone(tmp_path):
    stream = rs.resumable(load(write_shards(tmp_path, "parquet", [30])))
    formatted, plain = (each.tokenize(by_words).pack(8, labels=True) for each in (stream.with_format("torch"), stream))
    assert isinstance(next(iter(formatted))["labels"], torch.Tensor) and formatted.column_names == [
        "input_ids",
        "labels",
    ]
    plain.load_state_dict(formatted.state_dict())


def test_repr(tmp_path):
    web = rs.resumable(load(write_shards(tmp_path, "parquet", [5, 5]))).shuffle(seed=3).tokenize(by_words)
    stream = rs.mix({"web": web, "file": [{"input_ids": [1]}]}, {"web": 1, "file": 1}, by="tokens", lanes=4).pack(8)
    assert repr(stream).splitlines() == [
        "ResumableStream(",
        "    columns: ['input_ids', 'labels']",
        "    lanes: 4",
        "    mix(by='tokens') of",
        "        file (weight 1): map-style data of 1 items",
        f"        web (weight 1): {tmp_path}/part-000.parquet (2 files) .shuffle(seed=3, buffer_size=1000) .tokenize",
        "    .pack(length=8)",
        ")",
    ]


@pytest.mark.parametrize("wraps_first", [True, False])
def test_numpy_integers_are_integers(tmp_path, wraps_first):
    dataset = load(write_shards(tmp_path, "jsonl", [30, 30]))

    def run(number):
        def wrapped(data):
            return rs.resumable(data, lanes=number(2), rank=number(0), world_size=number(1))

        data = (wrapped(dataset) if wraps_first else dataset).skip(number(3)).take(number(40))
        data = data.shuffle(number(1), buffer_size=number(8)).map(dict, batched=True, batch_size=number(5))
        data = data.repeat(number(2))
        stream = rs.mix({"a": data if wraps_first else wrapped(data)}, {"a": number(1)}, max_epochs=number(1))
        with rs.ResumableLoader(stream, number(4), number(0)) as loader:
            loader.set_epoch(number(1))
            loader.skip(number(2))
            return json.dumps(loader.state_dict()), batch_ids(loader)

    assert run(np.int64) == run(int)


@pytest.mark.parametrize("wrong", [2.5, "8", True, [8]])
def test_a_count_that_is_no_whole_number_is_refused_where_it_is_given(wrong):
    stream = rs.resumable([{"id": 1}])
    calls = {
        "lanes": lambda: rs.resumable([], lanes=wrong),
        "buffer_size": lambda: stream.shuffle(0, buffer_size=wrong),
        "take": lambda: stream.take(wrong),
        "skip": lambda: stream.skip(wrong),
        "batch_size": lambda: stream.map(dict, batched=True, batch_size=wrong),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"{name} must be a whole number"):
            call()
