"""Going on with other files or weights."""

import random
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import pytest
from datasets import concatenate_datasets, interleave_datasets

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import NEW_DATASETS, encode, flat, ids, load, make_rows, through_json, write_shards
from tests.support.marks import quick_first, ranks_end_apart


def stopped(dataset, count, lanes=1):
    stream = rs.resumable(dataset, lanes=lanes)
    return ids(islice(stream, count)), through_json(stream.state_dict())


def going_on(dataset, state, allow=("files",), limit=None, **options):
    """The remaining ids, checked to resume exactly from every later position too."""

    def make():
        stream = rs.resumable(dataset)
        stream.load_state_dict(state, allow=allow, **options)
        return stream

    return ids(assert_resumes(make, limit=limit))


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("stop", [0, 4, 15, 29, 30])
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_unchanged_files_go_on_at_their_next_row(tmp_path, kind, stop, lanes):
    files = write_shards(tmp_path / "old", kind, [10, 10, 10])
    seen, state = stopped(load(files), stop, lanes)
    added = write_shards(tmp_path / "new", kind, [5], 100)
    Path(files[2]).write_bytes(encode(make_rows(7, 200), kind))
    present = load([*added, files[0], files[2]])
    with pytest.raises(rs.DataChangedError, match=r"part-001.* is gone now.*part-002.* had \d+ bytes.*was added"):
        rs.resumable(present).load_state_dict(state)
    unread = [i for i in range(10) if i not in seen]
    assert sorted(going_on(present, state)) == [*unread, *range(100, 105), *range(200, 207)]


@pytest.mark.parametrize("buffer_size", [4, 1000])
@pytest.mark.parametrize("stop", [1, 13, 28, 30])
def test_added_files_under_shuffle_and_map(tmp_path, stop, buffer_size):
    files = write_shards(tmp_path, "jsonl", [10] * 5)

    def build(files):
        return load(files).shuffle(seed=0, buffer_size=buffer_size).map(dict, batched=True, batch_size=4)

    seen, state = stopped(build(files[1:4]), stop)
    assert sorted(seen + going_on(build(files), state)) == list(range(50))


@pytest.mark.parametrize("seed", range(12))
def test_a_file_that_is_removed_under_a_shuffle_repeats_nothing(tmp_path, seed):
    rng, files = random.Random(seed), write_shards(tmp_path, "jsonl", [12] * 5)
    gone, lanes = rng.randrange(5), rng.choice([1, 2])

    def build(files):
        return load(files).shuffle(seed=seed, buffer_size=6).map(dict, batched=True, batch_size=4)

    seen, state = stopped(build(files), rng.randrange(60), lanes)
    counts = Counter(i for i in seen + going_on(build(files[:gone] + files[gone + 1 :]), state) if i // 12 != gone)
    assert len(counts) == counts.total() == 48


def test_changes_twice_and_the_next_epoch_has_just_the_present_files(tmp_path):
    files = write_shards(tmp_path, "jsonl", [10] * 4)
    seen, state = stopped(load(files[:2]), 5, lanes=2)
    for present in (files[:3], files[1:]):
        stream = rs.resumable(load(present))
        stream.load_state_dict(state, allow={"files"})
        seen += ids(islice(stream, 3))
        state = stream.state_dict()
    assert sorted(i for i in seen + going_on(load(files[1:]), state, allow=()) if i >= 10) == list(range(10, 40))
    stream.set_epoch(1)
    assert sorted(ids(stream)) == list(range(10, 40))


def test_a_file_rewritten_at_the_same_size(tmp_path):
    files = write_shards(tmp_path, "jsonl", [10, 10], start=10)
    _, state = stopped(load(files), 4)
    Path(files[0]).write_bytes(encode(make_rows(10, 50), "jsonl"))
    assert going_on(load(files), state) == [*range(20, 30), *range(50, 60)]


def test_a_long_file_list_stays_out_of_the_state(tmp_path):
    rng = random.Random(0)
    files = [write_shards(tmp_path, "jsonl", [1], i, f"{i:03d}{rng.getrandbits(64):x}")[0] for i in range(200)]
    _, state = stopped(load(files[:199]), 190)
    assert len(str(state)) < 1200
    assert going_on(load(files), state) == list(range(190, 200))  # appended files need no manifest
    with pytest.raises(rs.DataChangedError, match=r"had 199 files.*manifest="):
        going_on(load(files[1:]), state)
    assert going_on(load(files[1:]), state, manifest=rs.resumable(load(files[:199])).manifest()) == list(
        range(190, 200)
    )


def test_files_below_skip_may_only_change_after_its_rows(tmp_path):
    files = write_shards(tmp_path, "jsonl", [10] * 3)
    seen, state = stopped(load(files[:2]).skip(5), 3, lanes=2)
    assert sorted(seen + going_on(load(files).skip(5), state)) == list(range(5, 30))
    with pytest.raises(rs.DataChangedError, match="would now select others"):
        going_on(load(files[1:]).skip(5), state)


@pytest.fixture
def sources(tmp_path):
    return [load(write_shards(tmp_path / name, "parquet", [300], 1000 * i)) for i, name in enumerate("abc")]


def assert_each_source_goes_on(found):
    for source in {i // 1000 for i in found}:
        own = [i % 1000 for i in found if i // 1000 == source]
        assert own == list(range(len(own)))


def test_new_weights(sources):
    seen, state = stopped(interleave_datasets(sources[:2], [0.9, 0.1], seed=0), 50)
    changed = interleave_datasets(sources[:2], [0.1, 0.9], seed=0)
    with pytest.raises(rs.StateMismatchError, match=r'were \[0.9, 0.1\].*allow={"weights"}'):
        rs.resumable(changed).load_state_dict(state)
    rest = going_on(changed, state, {"weights"}, limit=60)
    assert_each_source_goes_on(seen + rest)
    assert sum(i >= 1000 for i in rest) > 45


@pytest.mark.skipif(not NEW_DATASETS, reason="needs the strategy that reads every row once")
@pytest.mark.parametrize("stop", quick_first(1, [17, 1, 40]))
@pytest.mark.parametrize("probabilities", [[0.1, 0.9], [0.2, 0.3, 0.5]])
def test_new_weights_or_a_new_source_under_blocks_in_hand(sources, stop, probabilities):
    def build(weights):
        parts = [source.take(40) for source in sources[: len(weights)]]
        mixed = interleave_datasets(parts, weights, seed=0, stopping_strategy="all_exhausted_without_replacement")
        return mixed.shuffle(seed=0, buffer_size=10).map(dict, batched=True, batch_size=7)

    seen, state = stopped(build([0.9, 0.1]), stop)
    rest = going_on(build(probabilities), state, {"weights", "files"})
    assert sorted(seen + rest) == [1000 * source + i for source in range(len(probabilities)) for i in range(40)]


@pytest.mark.parametrize("weighted", [False, True])
def test_a_source_removed_and_one_added(sources, weighted):
    a, b, c = sources
    seen, state = stopped(interleave_datasets([a, b], [0.5, 0.5] if weighted else None, seed=0), 31)
    changed = interleave_datasets([c, b], [0.4, 0.6] if weighted else None, seed=0)
    rest = going_on(changed, state, limit=40)
    assert {i // 1000 for i in rest} == {1, 2}
    assert_each_source_goes_on(seen + rest)


@pytest.mark.parametrize("stop", [3, 14])
def test_a_concatenation_finds_files_added_to_a_finished_source(tmp_path, stop):
    a, b, c = (write_shards(tmp_path / name, "jsonl", [10, 10], 20 * i) for i, name in enumerate("abc"))
    seen, state = stopped(concatenate_datasets([load(a[:1]), load(b)]), stop)
    assert sorted(seen + going_on(concatenate_datasets([load(c), load(a), load(b)]), state)) == list(range(60))


def test_new_weights_take_effect_at_the_next_row_under_a_shuffle(sources):
    def build(weights):
        return interleave_datasets(sources[:2], weights, seed=0).shuffle(seed=0, buffer_size=100)

    seen, state = stopped(build([1.0, 0.0]), 10)
    rest = going_on(build([0.0, 1.0]), state, {"weights"}, limit=20)
    assert max(seen) < 1000 <= min(rest)


@pytest.mark.parametrize("kind", ["jsonl", "csv.gz"])
@pytest.mark.parametrize("old", [4, 40])
def test_added_files_are_mixed_in(tmp_path, kind, old):
    files = write_shards(tmp_path, kind, [8000 // old] * 2 * old)
    seen, state = stopped(load(files[:old]).shuffle(seed=0, buffer_size=50), 500)
    stream = rs.resumable(load(files).shuffle(seed=0, buffer_size=50))
    stream.load_state_dict(state, allow={"files"})
    rest = ids(stream)
    assert sorted(seen + rest) == list(range(16000))
    assert 0.25 < sum(row >= 8000 for row in rest[:2000]) / 2000 < 0.75


@pytest.mark.parametrize("files", [3, 70])
@pytest.mark.parametrize("returns_with_more", [False, True])
def test_a_source_that_returns_goes_on_where_it_was(tmp_path, files, returns_with_more):
    rng = random.Random(0)
    names = [f"{i:03d}{rng.getrandbits(64):x}" for i in range(files + 1)]
    a = [write_shards(tmp_path / "a", "jsonl", [5], 5 * i, name)[0] for i, name in enumerate(names)]
    b, found = load(write_shards(tmp_path / "b", "parquet", [300], 1000)), []
    last = a if returns_with_more else a[1:]
    for step, parts in enumerate([[load(a[1:]), b], [b], [b], [load(last)]]):
        stream = rs.resumable(interleave_datasets(parts).shuffle(seed=0, buffer_size=4), lanes=1 + step)
        with rs.ResumableLoader(stream, collate_fn=ids) as loader:
            if step:
                loader.load(tmp_path / "saved", allow={"pipeline", "lanes", "files"})
            found += flat(islice(loader, 12 if step < 3 else None))
            loader.save(tmp_path / "saved")
    assert sorted(row for row in found if row < 1000) == list(range(0 if returns_with_more else 5, 5 * files + 5))


def test_a_source_with_no_list_of_its_files_warns_that_it_cannot_return(tmp_path):
    rng = random.Random(0)
    a = [write_shards(tmp_path / "a", "jsonl", [1], i, f"{rng.getrandbits(64):x}")[0] for i in range(70)]
    b = load(write_shards(tmp_path / "b", "jsonl", [9], 1000))
    _, state = stopped(concatenate_datasets([load(a), b]), 5)
    with pytest.warns(rs.ResumableWarning, match="start again if it returns.*manifest="):
        assert going_on(b, state, {"pipeline"}) == list(range(1000, 1009))


def test_a_file_that_returns_goes_on_where_it_was(tmp_path):
    files = write_shards(tmp_path, "jsonl", [10] * 4)
    seen, state = stopped(load(files), 14)
    stream = rs.resumable(load(files[2:]))
    stream.load_state_dict(state, allow={"files"})
    seen += ids(islice(stream, 3))
    assert sorted(seen + going_on(load(files), stream.state_dict())) == list(range(40))


@ranks_end_apart
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_each_rank_can_take_other_files_with_its_own_state(tmp_path, kind):
    files, found = write_shards(tmp_path, kind, [20] * 7), []
    for rank in range(2):
        before, after = (
            rs.resumable(load(present).shuffle(seed=0, buffer_size=6), lanes=4, rank=rank, world_size=2)
            for present in (files[:5], files[1:])
        )
        found += ids(islice(before, 15))
        after.load_state_dict(through_json(before.state_dict()), allow={"files"})
        found += ids(after)
    assert sorted(row for row in found if row >= 20) == list(range(20, 140))


def test_weights_that_do_not_add_up_to_1_are_not_taken_for_the_sizes_of_a_concatenation(tmp_path):
    sources = [load(write_shards(tmp_path / name, "jsonl", [20], start)) for name, start in (("a", 0), ("b", 100))]

    def mixed(weights):
        options = {"probabilities": weights, "seed": 0, "stopping_strategy": "all_exhausted_without_replacement"}
        return rs.resumable(datasets.interleave_datasets(sources, **options))

    stream = mixed([5, 3])
    assert len(list(islice(stream, 7))) == 7
    with pytest.raises(rs.StateMismatchError, match=r"weights were \[5.0, 3.0\] and are \[3.0, 5.0\] now"):
        mixed([3, 5]).load_state_dict(stream.state_dict())
