"""`rs.mix`, against plain counts."""

import logging
import math
from collections import Counter
from itertools import islice

import datasets
import numpy as np
import pytest

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import ids, load, make_rows, write_shards
from tests.support.marks import quick_first, shares_files
from tests.support.shares import EARLY, along_a_ramp, around_a_step, worst_miss
from tests.support.tokens import by_words, documents, worded


@pytest.mark.parametrize("measure", [around_a_step, along_a_ramp])
@pytest.mark.parametrize(("lanes", "tokens"), [(1, 400_000), (16, 2_000_000)])
def test_token_shares(measure, lanes, tokens):
    """benchmarks/recipes.py does this over 10 M tokens, and on 256 lanes too."""
    assert measure(lanes, tokens) <= 0.005


@pytest.mark.heavy
def test_long_documents_are_not_early_on_many_lanes():
    assert worst_miss(rs.Schedule({0: EARLY}), 256, 1_500_000, [(0, 100)]) <= 0.005


def test_a_step_causes_no_burst():
    schedule = rs.Schedule({0: {"a": 999, "b": 1}, 10_000: {"a": 1, "b": 1}})
    found = ids(islice(rs.mix({"a": make_rows(50), "b": make_rows(50, 100)}, schedule), 10_020))
    assert sum(row >= 100 for row in found[:10_000]) == 10 and 9 <= sum(row >= 100 for row in found[10_000:]) <= 11


def test_lanes_do_not_draw_the_same_source_at_once():
    stream = rs.mix({"a": make_rows(5000), "b": make_rows(5000, 10_000)}, {"a": 0.9, "b": 0.1}, lanes=256)
    counts = (np.array(ids(islice(stream, 20 * 256))) >= 10_000).reshape(20, 256).sum(1)
    assert counts.min() >= 5 and counts.max() <= 50


@pytest.mark.parametrize("lanes", [1, 4, 40])
@pytest.mark.parametrize("by", ["rows", "tokens"])
@shares_files
def test_max_epochs(tmp_path, lanes, by, caplog):
    def source(kind, sizes, start):
        files = write_shards(tmp_path / kind, kind, sizes, start, rows=worded(5))
        return rs.resumable(load(files)).shuffle(seed=0, buffer_size=8).tokenize(by_words)

    parts = {
        "web": source("jsonl", [90, 60], 0),
        "math": source("jsonl.gz", [11], 1000),
        "code": documents(9, 30, 2000),
    }
    limits = {"web": 1, "math": 3, "code": 2}
    stream = rs.mix(parts, {"web": 1, "math": 2, "code": 1}, by=by, max_epochs=limits, lanes=lanes)
    with caplog.at_level(logging.WARNING):
        rows = list(stream)
    expected = dict.fromkeys(range(150), 1) | dict.fromkeys(range(1000, 1011), 3) | dict.fromkeys(range(2000, 2030), 2)
    assert Counter(ids(rows)) == expected
    for name, start in (("web", 0), ("math", 1000), ("code", 2000)):
        own = [len(row["input_ids"]) for row in rows if start <= row["id"] < start + 1000]
        assert stream.progress().sources[name] == (len(own), sum(own), pytest.approx(limits[name], abs=0.01))
    assert "'math' has ended its epoch 2 in lane 0, and starts again" in caplog.text
    assert "'math' has ended its epoch 3 in lane 0, and leaves" in caplog.text


def test_the_others_share_the_weight_of_a_source_that_has_left():
    parts = {"a": make_rows(10), "b": make_rows(7, 100), "c": make_rows(7, 200)}
    found = ids(islice(rs.mix(parts, {"a": 4, "b": 3, "c": 1}, max_epochs={"a": 1}), 420))
    assert Counter(row // 100 for row in found[20:]) == {1: 300, 2: 100}


def test_weights_are_brought_forward_when_no_source_is_left_to_draw():
    schedule = rs.Schedule({0: {"a": 1, "never": 0}, 1e9: {"b": 1}})
    parts = {"a": make_rows(3), "b": make_rows(2, 10), "never": make_rows(2, 20)}
    assert ids(rs.mix(parts, schedule, max_epochs=1)) == [0, 1, 2, 10, 11]


@pytest.mark.parametrize("lanes", quick_first(1, [1, 3]))
@pytest.mark.parametrize("ramp", [False, True])
def test_resumes_at_every_row(tmp_path, lanes, ramp):
    web = load(write_shards(tmp_path, "parquet", [20, 9], rows=worded(6)))
    schedule = rs.Schedule({0: {"web": 1}, 60: {"web": 1, "math": 3}, 300: {"web": 2, "math": 1}}, ramp=ramp)

    def make():
        parts = {"web": rs.resumable(web).tokenize(by_words), "math": documents(4, 7, 100)}
        return rs.mix(parts, schedule, by="tokens", max_epochs={"math": 4, "web": 2}, lanes=lanes)

    assert len(assert_resumes(make)) == 2 * 29 + 4 * 7


def test_the_order_of_the_names_does_not_matter():
    parts = {"a": make_rows(9), "b": make_rows(5, 100)}
    one, other = (rs.mix(each, {"b": 1, "a": 2}, max_epochs=2) for each in (parts, dict(reversed(parts.items()))))
    assert list(one) == list(other)


def test_a_mix_within_a_mix():
    def make():
        inner = rs.mix({"py": documents(3, 4, 100), "c": documents(3, 4, 200)}, {"py": 3, "c": 1})
        return rs.mix({"web": documents(3, 9), "code": inner}, rs.Schedule({0: {"web": 1}, 20: {"code": 1}}))

    assert Counter(row // 100 for row in ids(assert_resumes(make, limit=60))) == {0: 20, 1: 30, 2: 10}
    list(islice(stream := make(), 60))
    assert {name: each.rows for name, each in stream.progress().sources.items()} == {
        "web": 20,
        "code": 40,
        "py": 30,
        "c": 10,
    }


def test_token_files_and_other_columns(tmp_path):
    np.arange(400, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    tokens = np.memmap(tmp_path / "tokens.bin", np.uint16, "r").reshape(-1, 8)

    def make():
        parts = {"file": rs.resumable(tokens).shuffle(seed=0), "other": documents(5, 20, 1000)}
        return rs.mix(parts, {"file": 1, "other": 1}, by="tokens", max_epochs=1).pack(
            16, pad_token_id=5000, labels=False
        )

    found = np.concatenate([row["input_ids"] for row in assert_resumes(make)])
    assert sorted(found[found < 1000]) == list(range(400))


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({"a": 1, "b": -1}, {}, "weight of 'b' must be"),
        ({"a": 1, "b": math.nan}, {}, "weight of 'b' must be"),
        ({"a": 1, "b": "2"}, {}, "weight of 'b' must be"),
        ({"a": 0, "b": 0}, {}, "At least one"),
        ({0: {"a": 1}}, {}, "rs.Schedule"),
        ([0.5, 0.5], {}, "dict by the sources' names"),
        ({"a": 1, "b": 1, "c": 1}, {}, "weights names 'c'"),
        ({"a": 1}, {}, "'b' has no weight"),
        ({"a": 1, "b": 1}, {"max_epochs": {"c": 1}}, "max_epochs names 'c'"),
        ({"a": 1, "b": 1}, {"max_epochs": {"b": 0}}, "max_epochs of 'b'"),
        ({"a": 1, "b": 1}, {"max_epochs": -1.5}, "above 0"),
        ({"a": 1, "b": 1}, {"by": "bytes"}, "by must be"),
        ({"a": 1, "b": 1}, {"by": "tokens"}, "source 'b' needs the column 'input_ids'"),
    ],
)
def test_bad_arguments_are_named(weights, options, message):
    with pytest.raises(ValueError, match=message):
        rs.mix({"a": documents(3, 5), "b": datasets.Dataset.from_list(make_rows(5))}, weights, **options)


def test_bad_schedules_are_named():
    for points, message in (
        ({5: {"a": 1}}, "first of which is 0"),
        ({0: {"a": 1}, 1e6: {"a": -1}}, "'a' at 1,000,000"),
    ):
        with pytest.raises(ValueError, match=message):
            rs.Schedule(points)
    with pytest.raises(ValueError, match="share of the run"):
        rs.Schedule({0: {"a": 1}, 0.8: {"a": 2}})
    scheduled = rs.mix({"a": make_rows(3)}, rs.Schedule({0: {"a": 1}, 5: {"a": 2}}))
    for nest in (lambda: scheduled.repeat(2), lambda: rs.mix({"all": scheduled}, {"all": 1})):
        with pytest.raises(ValueError, match="outermost mix"):
            nest()


@pytest.mark.parametrize("lanes", [1, 5])
@pytest.mark.parametrize("weights", [{"good": 1, "bad": 1}, rs.Schedule({0: {"good": 1}, 1e12: {"bad": 1}})])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "'bad' of the mix has no tokens"),
        ([{"input_ids": []}] * 30, "'bad' of the mix has no tokens"),
        (make_rows(9), r"source 'bad' has only \['id', 'text'\]"),
        ([{"input_ids": None}] * 9, "source 'bad' has None"),
        ([{"input_ids": [[1, 2]]}] * 9, "must be a flat list"),
        (np.arange(9), "reshape"),
    ],
)
def test_a_source_without_tokens_fails_before_the_first_row(lanes, weights, rows, message):
    stream = rs.mix({"good": documents(3, 20), "bad": rows}, weights, by="tokens", lanes=lanes)
    with pytest.raises(rs.ResumableError, match=message):
        next(iter(stream))


def test_a_late_row_without_tokens_is_reached_and_named():
    rows = iter(rs.mix({"a": [*documents(3, 20), {"id": 20}]}, {"a": 1}, by="tokens"))
    assert ids(islice(rows, 20)) == list(range(20))
    with pytest.raises(rs.BadDataError, match=r"index 20.*source 'a'"):
        next(rows)


DROPPING = {
    "filter": lambda stream: stream.filter(lambda row: False),
    "pack": lambda stream: stream.pack(1, overflow="drop", eos_token_id=-1, labels=False),
    "best fit": lambda stream: stream.pack(1, strategy="best_fit", overflow="drop", eos_token_id=-1, labels=False),
    "no loss": lambda stream: stream.map(lambda row: {"input_ids": [1]}).pack(4),
}


@pytest.mark.parametrize("name", DROPPING)
def test_a_stage_that_drops_everything_does_not_spin(name):
    parts = {name: datasets.Dataset.from_list(documents(3, 100)) for name in "ab"}
    stream = DROPPING[name](rs.mix(parts, {"a": 1, "b": 1}, lanes=2))
    with pytest.raises(rs.ResumableError, match="has dropped every row of the mix"):
        next(iter(stream))
    assert stream.estimate().rows == 0


def test_best_fit_says_when_it_blurs_a_schedule():
    parts, schedule = {"a": documents(9, 3000), "b": documents(9, 50, 5000)}, rs.Schedule({0: {"a": 1}, 9000: {"b": 1}})
    stream = rs.mix(parts, schedule, by="tokens")
    with pytest.warns(rs.ResumableWarning, match="within 16,384 tokens"):
        next(iter(stream.pack(128, strategy="best_fit")))
    assert max(row["input_ids"].max() for row in islice(stream.pack(128, strategy="best_fit", window=20), 50)) < 5000
