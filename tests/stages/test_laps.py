"""`repeat(2.5)` and `max_epochs=2.5`."""

from collections import Counter
from itertools import islice

import pytest

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import ids, load, through_json, write_shards

LIMITED = {
    "repeat": lambda source, limit: source.repeat(limit),
    "mix": lambda source, limit: rs.mix({"a": source}, {"a": 1}, max_epochs=limit),
}


@pytest.fixture(params=["jsonl", "parquet", "jsonl.gz", "list"])
def data(request, tmp_path):
    if request.param == "list":
        return [{"id": n} for n in range(600)]
    return load(write_shards(tmp_path, request.param, [200] * 3))


@pytest.mark.parametrize("limited", LIMITED.values(), ids=LIMITED)
def test_the_last_pass_has_the_same_half_on_any_lanes_and_through_a_change(data, limited):
    def make(lanes):
        return limited(rs.resumable(data, lanes=lanes).shuffle(0, buffer_size=20), 2.5)

    counts = Counter(ids(whole := make(1)))
    extra = [row for row, count in counts.items() if count == 3]
    assert set(counts.values()) == {2, 3} and len(counts) == 600 and 275 <= len(extra) <= 325
    assert 120 <= sum(row < 300 for row in extra) <= 180
    assert whole.estimate().rows == 1500 and Counter(ids(make(3))) == counts

    old, new = make(2), make(3)
    before = ids(islice(old, 1350))
    assert old.progress().share == pytest.approx(0.9, abs=0.03)
    new.load_state_dict(through_json(old.state_dict()), allow={"lanes"})
    assert Counter(before + ids(new)) == counts


@pytest.mark.parametrize("limited", LIMITED.values(), ids=LIMITED)
@pytest.mark.parametrize("packs", [False, True])
def test_it_resumes_anywhere(tmp_path, limited, packs):
    dataset = load(write_shards(tmp_path, "jsonl", [15, 15]))

    def make():
        source = rs.resumable(dataset, lanes=2).shuffle(0, buffer_size=7).filter(lambda row: row["id"] % 5)
        source = source.map(lambda row: {"input_ids": [row["id"]] * 5})
        return limited(source.pack(3) if packs else source, 1.5)

    assert len(assert_resumes(make)) == pytest.approx(60 if packs else 36, rel=0.2)


def test_progress_follows_a_last_pass_that_fits_one_window(tmp_path):
    source = rs.resumable(load(write_shards(tmp_path, "jsonl", [400]))).shuffle(0, buffer_size=1000)
    list(islice(stream := LIMITED["mix"](source, 1.5), 560))
    assert stream.progress().sources["a"].epochs == pytest.approx(1.4, abs=0.05)


def test_progress_counts_the_half_as_half_an_epoch():
    stream = rs.mix({"a": range(100), "b": range(100)}, {"a": 1, "b": 1}, max_epochs={"a": 2.5, "b": 0.25})
    assert sum(1 for _ in stream) == pytest.approx(275, abs=3)
    assert {name: each.epochs for name, each in stream.progress().sources.items()} == {"a": 2.5, "b": 0.25}


@pytest.mark.parametrize("limit", [0, -1, float("nan"), "2"])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="max_epochs of 'a' must be a number above 0"):
        rs.mix({"a": range(3)}, {"a": 1}, max_epochs=limit)
