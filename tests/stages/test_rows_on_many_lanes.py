"""The number of lanes does not change how many rows there are."""

import random
from collections import Counter
from itertools import islice

import pytest
from datasets import interleave_datasets

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import ids, load, write_shards
from tests.support.marks import shares_files

pytestmark = [shares_files, pytest.mark.filterwarnings("ignore:take.* counts along the global order")]
SECOND = 10**6


def uneven(count, start):
    """The rows of every other thousand are far longer."""
    rng = random.Random(start)
    return [{"id": i, "text": "x" * rng.randrange(400 if i // 1000 % 2 else 20)} for i in range(start, start + count)]


def pair(folder, kind, second_rows):
    first = write_shards(folder / "a", kind, [1000] * 3, rows=uneven, group=100)
    return load(first), load(write_shards(folder / "b", kind, [second_rows // 2] * 2, SECOND + 500, rows=uneven))


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
@pytest.mark.parametrize(
    ("kind", "second_rows"), [("jsonl", 3000), ("jsonl.gz", 3600), ("jsonl", 700), ("jsonl", 9000)]
)
def test_an_interleave_has_the_rows_of_one_lane(tmp_path, kind, second_rows, strategy):
    mixed = interleave_datasets(pair(tmp_path, kind, second_rows), stopping_strategy=strategy)
    expected = Counter(row >= SECOND for row in ids(mixed))
    for lanes in (4, 32):
        found = ids(rs.resumable(mixed, lanes=lanes))
        assert Counter(row >= SECOND for row in found) == pytest.approx(expected, rel=0.02)
        assert len(set(found)) == (len(found) if strategy == "first_exhausted" else 3000 + second_rows)


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
def test_a_random_interleave_resumes_and_keeps_its_length_through_a_change(tmp_path, strategy):
    mixed = interleave_datasets(pair(tmp_path, "jsonl", 1200), [0.75, 0.25], seed=0, stopping_strategy=strategy)

    def make(lanes=8):
        return rs.resumable(mixed, lanes=lanes).shuffle(0, buffer_size=20)

    expected = 4000 if strategy == "first_exhausted" else 4800
    assert len(assert_resumes(make, stops=[5, 3900])) == expected
    before = ids(islice(stream := make(), 1500))
    (changed := make(3)).load_state_dict(stream.state_dict(), {"lanes"})
    assert len(before + ids(changed)) == pytest.approx(expected, rel=0.06)  # what is left goes by bytes


def test_large_sources_in_order_are_striped_so_that_lanes_have_equally_many_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("resumable_streams.sources.files.node._SMALLEST_STRIPE", 1000)
    monkeypatch.setattr("resumable_streams.stages.counting.MOST_ROWS_COUNTED", 0)
    mixed = interleave_datasets(pair(tmp_path, "jsonl", 3600))
    found = ids(assert_resumes(lambda: rs.resumable(mixed, lanes=4), stops=[1000]))
    assert len(set(found)) == len(found) == pytest.approx(6000, rel=0.02)


@pytest.mark.parametrize(("count", "counts"), [(1000, False), (2900, True), (9000, False)])
def test_a_take_that_is_not_cheap_to_count_gives_its_rows(tmp_path, monkeypatch, count, counts):
    monkeypatch.setattr("resumable_streams.stages.counting.MOST_ROWS_COUNTED", 0)
    dataset = pair(tmp_path, "jsonl", 2)[0].shuffle(seed=0, buffer_size=50).take(count)
    assert len(set(ids(stream := rs.resumable(dataset, lanes=8)))) == min(count, 3000)
    assert ("a cold start counts" in stream.explain()) == counts


def test_a_take_of_most_of_a_large_corpus_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("resumable_streams.stages.counting.MOST_ROWS_COUNTED", 0)
    monkeypatch.setattr("resumable_streams.stages.take_in_order._MOST_ROWS_WORTH_COUNTING", 100)
    with pytest.raises(rs.ResumableError, match="Take before you shuffle"):
        list(rs.resumable(pair(tmp_path, "jsonl", 2)[0].shuffle(seed=0).take(2900), lanes=8))


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
def test_an_interleave_of_a_filtered_source_has_the_rows_of_one_lane(tmp_path, strategy):
    half = load(write_shards(tmp_path, "jsonl", [1000] * 4)).filter(lambda row: row["id"] % 2)
    other = load(write_shards(tmp_path, "jsonl", [1000] * 4, 10**6, "b"))
    mixed = interleave_datasets([half, other], stopping_strategy=strategy)
    one, eight = (len(list(rs.resumable(mixed, lanes=lanes))) for lanes in (1, 8))
    assert eight == pytest.approx(one, rel=0.02)
