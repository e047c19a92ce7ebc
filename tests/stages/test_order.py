"""The order itself, by plain counts. A resumed and an unbroken run would get these wrong alike."""

import random
from collections import Counter
from itertools import groupby, islice

import datasets
import numpy as np
import pytest
import torch
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import NEW_DATASETS, flat, ids, load, make_rows, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:.*share each file by row")


def shard_order(dataset, seed, epoch=0):
    """The files, of 4 rows each, in the order in which they are read."""
    stream = rs.resumable(dataset).shuffle(seed, buffer_size=1, max_buffer_input_shards=1, slice_bytes=0)
    stream.set_epoch(epoch)
    return tuple(shard for shard, _ in groupby(i // 4 for i in ids(stream)))


@pytest.mark.parametrize("before", ["nothing", "filter"])
@pytest.mark.parametrize("names", ["distinct", "equal"])
def test_another_seed_or_epoch_gives_another_shard_order(tmp_path, names, before):
    if names == "equal":
        paths = flat(write_shards(tmp_path / f"day={day:02d}", "jsonl", [4], 4 * day) for day in range(12))
    else:
        paths = write_shards(tmp_path, "jsonl", [4] * 12)
    dataset = {
        "nothing": load(paths),
        "filter": load(paths).filter(lambda row: row["id"] % 4),
    }[before]
    orders = [shard_order(dataset, seed, epoch) for seed in range(4) for epoch in range(3)]
    assert all(sorted(order) == list(range(12)) for order in orders)
    assert len(set(orders)) == 12 and len({order[0] for order in orders}) > 4


def test_indices_that_choose_or_pair_rows_keep_the_shards_in_order_and_say_so(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [4] * 6))
    with pytest.warns(rs.ResumableWarning, match="leaves them in that order"):
        held_out = dataset.filter(lambda row, index: index % 5 == 0, with_indices=True).shuffle(seed=1)
        assert sorted(ids(rs.resumable(held_out))) == [0, 5, 10, 15, 20]
    with pytest.warns(rs.ResumableWarning, match="leaves them in that order"):
        paired = rs.resumable(dataset.add_column("twin", list(range(24)))).shuffle(seed=1)
        assert [row["id"] - row["twin"] for row in paired] == [0] * 24
    with pytest.warns(rs.ResumableWarning, match="leaves the shards in their order"):
        list(rs.resumable(dataset.filter(lambda row: True).skip(2).shuffle(seed=1)))


def in_two_files(row):
    return row["id"] < 20


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize(
    "build",
    [
        lambda dataset: dataset.filter(in_two_files).shuffle(seed=0, buffer_size=5).repeat(None),
        lambda dataset: dataset.repeat(None).filter(in_two_files),
        lambda dataset: dataset.shuffle(seed=3, buffer_size=5).repeat(None).filter(in_two_files),
    ],
)
def test_an_endless_stream_never_ends_and_gives_its_rows_alike(tmp_path, build, lanes):
    dataset = build(load(write_shards(tmp_path, "jsonl", [10] * 16)))
    counts = Counter(ids(assert_resumes(lambda: rs.resumable(dataset, lanes=lanes), stops=[77, 402], limit=640)))
    assert counts.total() == 640 and sorted(counts) == list(range(20))
    assert max(counts.values()) - min(counts.values()) <= lanes


@pytest.mark.parametrize("seed", range(6))
def test_endless_streams_of_few_rows_never_end(seed):
    rng = random.Random(seed)
    kept, lanes = set(rng.sample(range(40), rng.randint(1, 3))), rng.choice([2, 8, 16])
    stream = rs.resumable(make_rows(40), lanes=lanes).shuffle(seed).filter(lambda row: row["id"] in kept).repeat(None)
    found = ids(islice(stream, 60))
    assert len(found) == 60 and set(found) == kept


def test_each_lap_has_each_row_once_in_an_order_of_its_own():
    found = ids(rs.resumable(make_rows(64), lanes=8).shuffle(0).repeat(3))
    laps = [found[at : at + 64] for at in (0, 64, 128)]
    assert all(sorted(lap) == list(range(64)) for lap in laps)
    assert len({frozenset(lap[:8]) for lap in laps}) == 3


def share_of_small(found):
    return sum(i >= 10**6 for i in found) / len(found)


def test_a_filtered_source_keeps_its_share_of_an_endless_mix(tmp_path):
    small = load(write_shards(tmp_path, "jsonl", [10] * 16, 10**6, "s")).filter(lambda row: row["id"] < 10**6 + 20)
    mixed = interleave_datasets(
        [load(write_shards(tmp_path, "jsonl", [400])).repeat(None), small.repeat(None)], [0.5, 0.5], 0
    )
    found = ids(islice(rs.resumable(mixed, lanes=8), 3000))
    assert [share_of_small(found[at : at + 1000]) for at in (0, 1000, 2000)] == pytest.approx([0.5] * 3, abs=0.05)


@pytest.mark.parametrize("lanes", [1, 8, 512])
@pytest.mark.parametrize("strategy", ["endless", "all_exhausted", "first_exhausted"])
def test_a_small_source_has_its_share_on_any_lanes(tmp_path, strategy, lanes):
    sources = [load(write_shards(tmp_path, "jsonl", [2500])), load(write_shards(tmp_path, "jsonl", [200], 10**6, "s"))]
    if strategy == "endless":
        mixed = interleave_datasets([source.repeat(None) for source in sources], [0.5, 0.5], seed=0)
    else:
        mixed = interleave_datasets(sources, [0.5, 0.5], seed=0, stopping_strategy=strategy)
    found = ids(islice(rs.resumable(mixed, lanes=lanes), 2000))
    halves = [found[: len(found) // 2], found[len(found) // 2 :]] if len(found) == 2000 else [found]
    assert list(map(share_of_small, halves)) == pytest.approx([0.5] * len(halves), abs=0.06)


@pytest.mark.skipif(not NEW_DATASETS, reason="needs the strategy that reads every row once")
def test_a_finite_mix_that_cannot_hold_its_weights_says_so(tmp_path):
    sources = [load(write_shards(tmp_path, "jsonl", [100])), load(write_shards(tmp_path, "jsonl", [3], 10**6, "s"))]
    mixed = interleave_datasets(sources, [0.5, 0.5], seed=0, stopping_strategy="all_exhausted_without_replacement")
    with pytest.warns(rs.ResumableWarning, match="cannot hold its weights"):
        assert len(list(rs.resumable(mixed, lanes=8))) == 103


@pytest.mark.parametrize(
    ("kind", "lanes"), [("jsonl", 1), ("jsonl", 8), ("jsonl", 512), ("jsonl.gz", 8), ("parquet", 8)]
)
def test_a_shuffled_concatenation_spreads_long_and_short_rows_through_the_epoch(tmp_path, kind, lanes):
    def long_rows(count, start):
        return [{"id": i, "text": f"{i} " * 300} for i in range(start, start + count)]

    short = load(write_shards(tmp_path, kind, [3000] * 2, group=500)).filter(lambda row: row["id"] % 2)
    long = load(write_shards(tmp_path, kind, [500] * 2, 10**6, "s", rows=long_rows, group=100))
    found = ids(rs.resumable(concatenate_datasets([short, long]).shuffle(seed=0, buffer_size=10), lanes=lanes))
    assert len(set(found)) == len(found) == 4000
    assert [share_of_small(found[at : at + 800]) for at in range(0, 4000, 800)] == pytest.approx([0.25] * 5, abs=0.07)


def noisy(row):
    return {"noise": (random.random(), float(np.random.rand()), float(torch.rand(())))[row["id"] % 3]}


@pytest.mark.parametrize("combine", [interleave_datasets, concatenate_datasets])
def test_random_maps_on_two_branches_draw_other_numbers(tmp_path, combine):
    dataset = load(write_shards(tmp_path, "jsonl", [12]))
    noise = [row["noise"] for row in rs.resumable(combine([dataset.map(noisy), dataset.map(noisy)]))]
    assert len(set(noise)) == len(noise) >= 23


def test_a_random_generator_draws_anew_in_each_lap_and_epoch():
    dataset = datasets.IterableDataset.from_generator(lambda: (noisy({"id": i}) for i in range(20)))

    def make(epoch):
        stream = rs.resumable(dataset.repeat(2))
        stream.set_epoch(epoch)
        return stream

    with pytest.warns(rs.ResumableWarning, match="REPLAYS"):
        rows = flat(assert_resumes(lambda epoch=epoch: make(epoch), stops=[18, 39]) for epoch in (0, 1))
    assert len({row["noise"] for row in rows}) == 80


def test_a_map_that_seeds_the_generators_gets_the_numbers_of_datasets(tmp_path):
    def seeding(row):
        random.seed(row["id"]), np.random.seed(row["id"]), torch.manual_seed(row["id"])
        return {"noise": [random.random(), np.random.randn(), np.random.randint(99), float(torch.rand(()))]}

    dataset = load(write_shards(tmp_path, "jsonl", [20])).map(seeding)
    assert list(rs.resumable(dataset)) == list(dataset)


@pytest.mark.filterwarnings("ignore:Ranks read their own lanes")
@pytest.mark.parametrize("kind", ["jsonl.gz", "csv", "tar"])
@pytest.mark.parametrize(("sizes", "ranks", "expected"), [([24], 2, [12, 12]), ([60, 20], 4, [20] * 4)])
def test_fewer_files_than_ranks_are_shared_by_row(tmp_path, kind, sizes, ranks, expected):
    def incompressible(count, start):
        return [{"id": i, "text": random.Random(i).randbytes(200).hex()} for i in range(start, start + count)]

    dataset = load(write_shards(tmp_path, kind, sizes, rows=incompressible))
    with pytest.warns(rs.ResumableWarning, match="share each file by row"):
        found = [
            ids(assert_resumes(lambda rank=rank: rs.resumable(split_dataset_by_node(dataset, rank, ranks)), stops=[5]))
            for rank in range(ranks)
        ]
    assert list(map(len, found)) == expected and sorted(flat(found)) == list(range(sum(sizes)))
