"""`stream.split`, and the other ways to hold rows out."""

import os
import random
import shutil
from itertools import islice

import datasets
import pytest

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import ids, load, make_rows, text_rows, through_json, write_shards
from tests.support.marks import leaves_shards_in_order, numbers_all_rows, replays_a_shard, shares_files

pytestmark = shares_files


def runs_in(rows):
    return sum(row - 1 not in rows for row in rows)


@pytest.mark.parametrize("kind", ["jsonl", "txt", "parquet", "feather.arrow", "jsonl.gz", "csv", "arrow"])
def test_the_parts_are_the_corpus_on_any_lanes_and_in_any_epoch(tmp_path, kind):
    dataset, expected = load(write_shards(tmp_path, kind, [900, 30, 1500, 600], group=40)), None
    for lanes in (1, 3):
        train, held_out = rs.resumable(dataset, lanes=lanes).split(256, seed=3)
        train = train.shuffle(lanes, buffer_size=50)
        train.set_epoch(lanes), held_out.set_epoch(lanes)
        held = sorted(ids(held_out))
        assert held == (expected := expected or held) and 0.9 * 256 <= len(held) <= 256
        assert sorted(held + ids(train)) == list(range(3030))
    if kind not in ("jsonl.gz", "csv", "arrow"):  # of these it takes the heads
        assert len({*held, *ids(rs.resumable(dataset).split(256, seed=4)[1])}) > 400


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "jsonl.gz"])
def test_both_parts_resume_and_change_their_lanes(tmp_path, kind):
    dataset = load(write_shards(tmp_path, kind, [700, 500], group=40))
    for part in range(2):

        def make(lanes=2, part=part):
            return rs.resumable(dataset, lanes=lanes).shuffle(0, buffer_size=9).split(300)[part]

        expected = ids(assert_resumes(make, stops=[1, 100, 200]))
        before = ids(islice(stream := make(), 101))
        (stream_after := make(5)).load_state_dict(stream.state_dict(), {"lanes"})
        assert sorted(before + ids(stream_after)) == sorted(expected)
        assert make().estimate().rows == pytest.approx(len(expected), rel=0.15)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_the_hold_out_comes_from_over_100_places(tmp_path, kind):
    dataset = load(write_shards(tmp_path, kind, [4000] * 16, group=100))
    held = set(ids(rs.resumable(dataset).split(1000)[1]))
    assert len(held) == pytest.approx(1000, rel=0.02) and runs_in(held) > 100
    assert len({row // 1000 for row in held}) > 56  # of 64 stretches


def test_of_files_that_cannot_be_entered_it_takes_the_heads_of_many(tmp_path):
    held = ids(rs.resumable(load(write_shards(tmp_path, "jsonl.gz", [50] * 200))).split(256)[1])
    assert len(held) == 256 and len({row // 50 for row in held}) > 100 and max(row % 50 for row in held) < 4


def test_a_place_costs_a_row_group(tmp_path, server):
    paths = write_shards(tmp_path, "parquet", [20_000] * 2, rows=lambda n, start: text_rows(n, 300, start), group=50)
    _, held_out = rs.resumable(load(server.urls(paths))).split(1024)
    held_out.explain(), server.settle(), server.reset()
    assert len(ids(held_out)) > 1000
    assert server.settle() < sum(map(os.path.getsize, paths)) * 128 / 800 + 2 * 400_000  # and each footer


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "jsonl.gz"])
def test_nothing_leaks_when_files_and_folders_are_added_or_all_are_moved(tmp_path, kind):
    old = write_shards(tmp_path / "data" / "m", kind, [800] * 3, group=40)
    new = write_shards(tmp_path / "data" / "a", kind, [700] * 3, 2400, group=40)

    def parts(files, lanes):
        train, held_out = rs.resumable(load(files), lanes=lanes).split(256)
        return train.shuffle(0, buffer_size=30), set(ids(held_out))

    (train, held_before), (later, held_after) = parts(old, 2), parts(new + old, 3)
    trained = ids(islice(train, 1500))
    later.load_state_dict(through_json(train.state_dict()), {"files", "lanes"}, train.manifest())
    assert sorted([*trained, *ids(later), *(held_before | held_after)]) == list(range(4500))
    assert len(held_after) > 230
    moved = shutil.copytree(tmp_path / "data" / "m", tmp_path / "elsewhere")
    assert parts(sorted(moved.iterdir()), 1)[1] == held_before


@pytest.mark.parametrize("edit", ["rows", "seed", "removed", "added", "swapped", "a file is gone"])
def test_a_resume_that_would_move_the_hold_out_is_refused(tmp_path, edit):
    paths = write_shards(tmp_path, "jsonl", [300] * 3)
    whole = rs.resumable(load(paths))
    saved = whole if edit == "added" else whole.split(100)[0]
    list(islice(saved, 50))
    edited = {
        "rows": lambda: whole.split(101)[0],
        "seed": lambda: whole.split(100, seed=1)[0],
        "removed": lambda: rs.resumable(load(paths)),
        "added": lambda: rs.resumable(load(paths)).split(100)[0],
        "swapped": lambda: whole.split(100)[1],
        "a file is gone": lambda: rs.resumable(load(paths[:2])).split(100)[0],
    }[edit]()
    with pytest.raises(rs.StateMismatchError, match="would leak a hold-out set"):
        edited.load_state_dict(saved.state_dict(), {"files", "pipeline"})


@replays_a_shard
@pytest.mark.parametrize("source", ["files", "map-style", "generator"])
def test_a_second_split_takes_other_rows(tmp_path, source):
    def in_random_order():
        yield from random.sample(make_rows(1000), 1000)

    dataset = {
        "files": lambda: load(write_shards(tmp_path, "jsonl", [500] * 2)),
        "map-style": lambda: datasets.Dataset.from_list(make_rows(1000)),
        "generator": lambda: datasets.IterableDataset.from_generator(in_random_order),
    }[source]()
    rest, test = rs.resumable(dataset).map(dict).split(100)
    train, validation = rest.split(100)
    (train := train.shuffle(0)).set_epoch(2)
    assert sorted(ids(train) + ids(validation) + ids(test)) == list(range(1000))
    assert len(ids(test)) > 90


def test_a_split_after_a_stage_that_joins_or_counts_rows_is_refused(tmp_path):
    stream = rs.resumable(load(write_shards(tmp_path, "jsonl", [50])))
    for later in (stream.repeat(2), stream.take(9), stream.split(5)[1], rs.mix({"a": stream}, {"a": 1})):
        with pytest.raises(rs.ResumableError, match="Split each source first"):
            later.split(5)


@numbers_all_rows
@leaves_shards_in_order
@pytest.mark.filterwarnings("ignore:.* all passes have one order")
@pytest.mark.parametrize("before", ["nothing", "shuffle", "random filter"])
def test_a_row_keeps_its_index_through_shuffles_epochs_lanes_and_mixes(tmp_path, before):
    dataset = load(write_shards(tmp_path, "jsonl", [40] * 5))

    def numbered(lanes=1):
        stream = rs.resumable(dataset, lanes=lanes)
        stream = stream.shuffle(3, buffer_size=7) if before == "shuffle" else stream
        stream = stream.filter(lambda row: random.random() < 0.8) if before == "random filter" else stream
        return stream.map(lambda row, index: {"index": index, "noise": random.random()}, with_indices=True)

    first = {(row["id"], row["index"]): row["noise"] for row in numbered()}
    for stream in (numbered(3).shuffle(1), rs.mix({"a": numbered(2)}, {"a": 1}, max_epochs=2)):
        stream.set_epoch(1)
        later = {(row["id"], row["index"]): row["noise"] for row in stream}
        assert later.keys() == first.keys() and not set(later.values()) & set(first.values())


def test_indices_after_a_shuffle_without_a_seed_are_refused(tmp_path):
    stream = rs.resumable(load(write_shards(tmp_path, "jsonl", [9]))).shuffle()
    with pytest.raises(rs.ResumableError, match="a hold-out by index would leak"):
        list(stream.filter(lambda row, index: index % 2, with_indices=True))


def test_a_take_of_shuffled_map_style_data_is_one_subset_in_a_new_order_each_epoch():
    def make(lanes=1, epoch=0):
        (stream := rs.resumable(make_rows(500), lanes=lanes).shuffle(0).map(dict).take(60)).set_epoch(epoch)
        return stream

    first, second = ids(assert_resumes(make, stops=[17])), ids(make(7, epoch=1))
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == 60 and max(first) > 400
    before = ids(islice(stream := make(), 25))
    (changed := make(4)).load_state_dict(stream.state_dict(), {"lanes"})
    assert sorted(before + ids(changed)) == sorted(first)


@pytest.mark.parametrize("kind", ["jsonl.gz", "arrow", "csv"])
def test_a_second_split_of_heads_begins_after_the_first(tmp_path, kind):
    train, first = rs.resumable(load(write_shards(tmp_path, kind, [300] * 4))).split(200)
    train, second = train.split(100)
    assert (len(ids(first)), len(ids(second))) == (200, 100)
    assert sorted(ids(train) + ids(first) + ids(second)) == list(range(1200))


def test_the_estimate_of_a_small_source_counts_places_that_overlap_once(tmp_path):
    for part in rs.resumable(load(write_shards(tmp_path, "jsonl", [500] * 2))).split(900):
        assert part.estimate().rows == len(list(part))


def test_a_take_after_a_filter_of_shuffled_map_style_data_has_its_rows():
    stream = rs.resumable([{"id": number} for number in range(100)]).shuffle(0).filter(lambda row: row["id"] % 2)
    with pytest.warns(rs.ResumableWarning, match="depend on the lanes and the epoch"):
        assert len(ids(stream.take(30))) == 30
