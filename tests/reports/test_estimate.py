"""`stream.estimate()`, against a pass over the data. benchmarks/estimate.py does the same at full size."""

import math

import datasets
import pytest
from datasets import concatenate_datasets, interleave_datasets

import resumable_streams as rs
from resumable_streams.core.sample import Budget
from tests.support.data import FORMATS, load, make_rows, text_rows, write_shards
from tests.support.marks import replays_a_shard
from tests.support.tokens import by_words, documents, worded


def by_bytes(texts):
    return [range(len(text) // 40) for text in texts]


def truth(stream):
    lengths = [len(row.get("input_ids", ())) for row in stream]
    return len(lengths), sum(lengths)


@pytest.mark.parametrize("kind", [*FORMATS, "jsonl.gz", "jsonl.zst"])
def test_a_sample_of_each_format(server, monkeypatch, kind):
    monkeypatch.setattr("resumable_streams.reports.estimate.Budget", lambda: Budget(2e6, 4e6))
    rows = {"tar": 900, "jsonl.gz": 6000, "jsonl.zst": 6000}.get(kind, 3000)
    paths = write_shards(server.root, kind, [rows, rows * 3 // 2], rows=text_rows, group=200)
    stream = rs.resumable(load(server.urls(paths))).tokenize(by_bytes)
    stream.state_dict()
    server.settle(), server.reset()
    found = stream.estimate()
    assert server.settle() < 6e6
    rows, tokens = truth(stream)
    assert (found.rows, found.tokens) == pytest.approx((rows, tokens), rel=0.05)
    assert 0 < found.tokens_error < 0.1 * tokens and (found.rows_error == 0) == (kind == "parquet")


def doubled(batch):
    return {"text": batch["text"][: len(batch["text"]) // 2 * 2] * 2}


PIPELINES = {
    "filter": lambda a, b: rs.resumable(a.filter(lambda row: row["id"] % 4)).shuffle(seed=0),
    "resizing map": lambda a, b: rs.resumable(a.map(doubled, batched=True, batch_size=50, remove_columns="id")),
    "skip and repeat": lambda a, b: rs.resumable(a.skip(100).repeat(3)),
    "take of no end": lambda a, b: rs.resumable(a.repeat(None).take(2500)),
    "concatenate": lambda a, b: rs.resumable(concatenate_datasets([a, b])),
    "first exhausted": lambda a, b: rs.resumable(interleave_datasets([a, b])),
    "all exhausted": lambda a, b: rs.resumable(interleave_datasets([a, b], stopping_strategy="all_exhausted")),
    "mix": lambda a, b: rs.mix({"a": a, "b": b}, {"a": 1, "b": 1}, max_epochs={"a": 1, "b": 3}),
    "cut by its schedule": lambda a, b: rs.mix(
        {"a": a, "b": b}, rs.Schedule({0: {"a": 1, "b": 1}, 2000: {"b": 1}}, ramp=True), max_epochs={"b": 4}
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_stages(tmp_path, name):
    a = load(write_shards(tmp_path, "jsonl", [700, 500], rows=worded(20, 0.3)))
    b = load(write_shards(tmp_path, "parquet", [600], 5000, rows=worded(70, 0.3), group=100))
    stream = PIPELINES[name](a, b).tokenize(by_words)
    for each in (stream, stream.pack(128), stream.pack(512, strategy="best_fit")):
        assert each.estimate()[:2] == pytest.approx(truth(each), rel=0.03)
    # Half of b's documents nearly fill a row, so the padding depends on how much of a lies beside them.
    tight = stream.pack(64, strategy="best_fit", overflow="drop", eos_token_id=0)
    assert tight.estimate()[:2] == pytest.approx(truth(tight), rel=0.1)


def test_a_mix_without_an_end_tells_of_its_sources():
    parts = {"a": documents(5, 40_000), "b": datasets.Dataset.from_list(documents(9, 100))}
    found = rs.mix(parts, {"a": 1, "b": 1}, by="tokens").pack(16).estimate()
    assert found[:2] == (math.inf, math.inf) and found.sources["b"][:4] == (*truth(parts["b"]), 0, 0)
    rows, tokens, rows_error, tokens_error, _ = found.sources["a"]
    assert (rows, rows_error) == (40_000, 0) and abs(tokens - truth(parts["a"])[1]) < 1.5 * tokens_error < 0.03 * tokens


def test_an_estimate_leaves_the_position_alone():
    stream = rs.resumable(make_rows(10))
    next(rows := iter(stream))
    state = stream.state_dict()
    assert stream.estimate()[:4] == (10, None, 0, None) and stream.state_dict() == state and next(rows)["id"] == 1


@replays_a_shard
def test_generators(monkeypatch):
    def generate(shards):
        yield from ({"id": row} for shard in shards for row in range(shard))

    def stream(shards):
        return rs.resumable(datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": shards}))

    monkeypatch.setattr("resumable_streams.reports.estimate.Budget", lambda: Budget(rows=2000))
    assert stream([100] * 500).estimate().rows == 50_000
    with pytest.raises(rs.ResumableError, match="cannot tell the length"):
        stream([10**9]).estimate()
