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


@pytest.mark.parametrize("limited", LIMITED.values(), ids=LIMITED)
@pytest.mark.parametrize(
    ("before", "after", "reached"), [(0.5, 1, 0), (0.25, 0.75, 0.1), (1.5, 2.5, 0.4), (1.5, 2.5, 0.9), (1.5, 2, 1)]
)
def test_a_raised_limit_gives_the_rows_of_a_run_that_began_with_it_or_is_refused(data, limited, before, after, reached):
    def make(limit, lanes=2):
        return limited(rs.resumable(data, lanes=lanes).shuffle(0, buffer_size=20), limit)

    rows = ids(islice(first := make(before), None if reached == 1 else int(600 * before * reached)))
    (old := make(before, lanes=3)).load_state_dict(first.state_dict(), allow={"lanes"})
    for state in (first.state_dict(), old.state_dict()):
        new, allow = make(after), {"weights", "pipeline", "lanes"}
        if len(rows) > 600 * int(before):
            with pytest.raises(rs.StateMismatchError, match=f"limit of {before} passes .* can no longer be raised"):
                new.load_state_dict(state, allow=allow)
            make(None).load_state_dict(state, allow=allow)
            make(before - 0.125).load_state_dict(state, allow=allow)
        else:
            new.load_state_dict(state, allow=allow)
            assert Counter(rows + ids(new)) == Counter(ids(make(after)))


@pytest.mark.parametrize("lanes", [1, 3])
def test_no_stop_under_a_window_loses_a_row_to_a_raised_limit(tmp_path, lanes):
    data = load(write_shards(tmp_path, "jsonl", [5, 25]))

    def make(limit, lanes=2):
        source = rs.resumable(data, lanes=lanes).map(lambda row: {"input_ids": [1 + row["id"]] * (2 + row["id"] % 3)})
        return source.repeat(limit).pack(5, strategy="best_fit", window=4)

    def tokens(rows):
        return Counter(int(token) for row in rows for token in row["input_ids"] if token)

    refused, expected = [], tokens(make(2))
    for stop in range(len(list(make(1.5)))):
        rows = list(islice(first := make(1.5), stop))
        (old := make(1.5, lanes)).load_state_dict(first.state_dict(), allow={"lanes"})
        try:
            (new := make(2)).load_state_dict(old.state_dict(), allow={"lanes", "pipeline"})
        except rs.StateMismatchError:
            refused.append(stop)
        else:
            assert tokens([*rows, *new]) == expected
    assert refused[0] > 8


def test_a_source_with_a_begun_part_cannot_become_a_whole_one():
    list(islice(old := rs.resumable(range(100)).repeat(0.5), 10))
    with pytest.raises(rs.StateMismatchError, match="can no longer be raised"):
        rs.resumable(range(100)).load_state_dict(old.state_dict(), allow={"pipeline"})


@pytest.mark.parametrize("times", [-1.5, float("nan"), "2"])
def test_a_bad_repeat_is_refused(times):
    with pytest.raises(ValueError, match="num_times must be"):
        rs.resumable(range(3)).repeat(times)
