"""Going on with more or fewer lanes, through each loader."""

import json
import random
from collections import Counter
from itertools import islice

import datasets
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import (
    COMPRESSED,
    FORMATS,
    NEW_DATASETS,
    flat,
    ids,
    load,
    make_rows,
    text_rows,
    through_json,
    write_shards,
)
from tests.support.marks import has_empty_shares, quick_first, ranks_end_apart, replays_a_shard, shares_files
from tests.support.ranks import results_on_ranks
from tests.support.recipes import EVERYTHING, Corpus, changed, generate, most_uses, random_recipe, reports, used_up

pytestmark = [shares_files, replays_a_shard]


def source(folder, kind, sizes, **options):
    if kind == "generator":
        shards = [range(sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]
        return datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": shards})
    if kind == "json":
        folder.mkdir(exist_ok=True)
        (folder / "all.json").write_text(json.dumps(make_rows(sum(sizes))))
        return load(folder / "all.json")
    return make_rows(sum(sizes)) if kind == "map-style" else load(write_shards(folder, kind, sizes, **options))


@pytest.mark.parametrize("shuffles", quick_first(1, [False, True]))
@pytest.mark.parametrize("kind", [*FORMATS, *COMPRESSED, "json", "generator", "map-style"])
def test_every_format(tmp_path, small_reads, kind, shuffles):
    small_reads(200)
    dataset, found, state = source(tmp_path, kind, [90, 3, 47], group=30), [], None

    def make(lanes):
        stream = rs.resumable(dataset, lanes=lanes)
        stream = stream.shuffle(seed=0, buffer_size=8, max_buffer_input_shards=2) if shuffles else stream
        if state:
            stream.load_state_dict(state, allow={"lanes"})
        return stream

    for lanes, count in ((1, 11), (7, 30), (2, 0), (16, 25), (3, 9)):
        stream = make(lanes)
        found += ids(islice(stream, count))
        state = through_json(stream.state_dict())
    assert sorted(found + ids(assert_resumes(lambda: make(5), stops=[1, 20]))) == list(range(140))


@pytest.mark.parametrize(
    "kind", quick_first(2, ["jsonl", "parquet", "one row group", "jsonl.gz", "generator", "map-style"])
)
@pytest.mark.heavy
def test_one_lane_grows_to_eight_on_four_ranks_that_share_the_work(tmp_path, kind):
    options = {"group": 10**6} if kind == "one row group" else {"group": 500}
    dataset = source(tmp_path, "parquet" if kind == "one row group" else kind, [3000, 3000], **options)
    calls = []

    def counted(row):
        calls.append(1)
        return {"id": row["id"]}

    def make(**options):
        stream = rs.resumable(dataset).shuffle(seed=0, buffer_size=200).map(counted)
        return rs.ResumableLoader(stream, collate_fn=ids, **options)

    with make(batch_size=8) as loader:
        seen = flat(islice(loader, 100))
        loader.save(tmp_path / "saved")

    def run(rank):
        calls.clear()
        stream = rs.resumable(dataset, lanes=8).shuffle(seed=0, buffer_size=200).map(counted)
        with rs.ResumableLoader(stream, batch_size=4, collate_fn=ids) as loader:
            loader.load(tmp_path / "saved", allow={"lanes"})
            return flat(loader), len(calls)

    rows, counts = zip(*results_on_ranks(4, run))
    assert sorted(seen + flat(rows)) == list(range(6000))
    assert all(count == pytest.approx(5200 / 4, rel=0.1) for count in counts), counts


def test_fewer_lanes_hold_fewer_rows(tmp_path):
    dataset, read = load(write_shards(tmp_path, "parquet", [5000] * 4, group=500)), []

    def make(lanes):
        read.clear()
        return (
            rs.resumable(dataset, lanes=lanes).map(lambda row: read.append(1) or row).shuffle(seed=0, buffer_size=100)
        )

    before = make(64)
    seen, held_by_64 = ids(islice(before, 640)), len(read)
    after = make(4)
    after.load_state_dict(before.state_dict(), allow={"lanes"})
    rows = iter(after)
    seen, held_by_4 = seen + ids(islice(rows, 40)), len(read)
    assert held_by_4 * 16 <= held_by_64 and sorted(seen + ids(rows)) == list(range(20000))


def test_the_lanes_are_ranks_times_workers_unless_they_are_given(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [40]))
    before = rs.resumable(dataset)
    seen = ids(islice(before, 7))
    with rs.ResumableLoader(dataset, num_workers=3, collate_fn=ids) as loader:
        loader.load_state_dict(before.state_dict())
        with pytest.warns(rs.ResumableWarning, match='1 lanes for 3 ranks and workers.*allow={"lanes"}'):
            next(iter(loader))
        loader.load_state_dict(before.state_dict(), allow={"lanes"})
        assert loader.state_dict()["lane_count"] == 3 and sorted(seen + flat(loader)) == list(range(40))


@ranks_end_apart
def test_torchdatas_loader_on_other_ranks_and_workers_with_another_pipeline(tmp_path):
    dataset, found, states = load(write_shards(tmp_path, "jsonl", [70, 80])), [], []
    for world_size, workers, size, batches in ((2, 2, 5, 6), (3, 1, 9, 3), (1, 2, 9, None)):
        saved, states = states, []
        for rank in range(world_size):
            stream = rs.resumable(
                dataset.shuffle(seed=0, buffer_size=size), lanes=world_size * workers, rank=rank, world_size=world_size
            )
            if saved:
                stream.load_state_dict(saved, allow={"pipeline", "lanes"})
            loader = StatefulDataLoader(stream, batch_size=2, num_workers=workers, collate_fn=ids)
            found += flat(islice(loader, 2))
            state = loader.state_dict()
            loader = StatefulDataLoader(
                rs.resumable(dataset.shuffle(seed=0, buffer_size=size), rank=rank, world_size=world_size),
                batch_size=2,
                num_workers=workers,
                collate_fn=ids,
            )
            loader.load_state_dict(state)
            found += flat(islice(loader, batches))
            states.append(through_json(loader.state_dict()))
    assert sorted(found) == list(range(150))


@ranks_end_apart
def test_other_lanes_need_the_whole_jobs_state(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [40]))
    state = rs.resumable(dataset, rank=0, world_size=2).state_dict()
    with pytest.raises(rs.StateMismatchError, match=r"lacks the lanes \[1\] of 2.*whole job's state"):
        rs.resumable(dataset, lanes=4, rank=0, world_size=2).load_state_dict(state, allow={"lanes"})


@pytest.mark.parametrize("kind", ["jsonl", "map-style"])
def test_a_change_straight_after_skip(tmp_path, kind):
    dataset = source(tmp_path, kind, [60, 60])

    def make(lanes):
        stream = rs.resumable(dataset, lanes=lanes).shuffle(seed=0, buffer_size=20).filter(lambda row: row["id"] % 7)
        return rs.ResumableLoader(stream.map(dict), batch_size=3, collate_fn=ids)

    passed, before, after = flat(islice(make(2), 9)), make(2), make(3)
    before.skip(9)
    after.load_state_dict(before.state_dict(), allow={"pipeline", "lanes"})
    assert sorted(passed + flat(after)) == [row for row in range(120) if row % 7]


@pytest.mark.skipif(not NEW_DATASETS, reason="needs the mix that reads every row once")
@pytest.mark.parametrize("seed", quick_first(2, range(6)))
@has_empty_shares
def test_a_chain_of_changes_on_other_ranks_and_workers(tmp_path, seed):
    rng = random.Random(seed)
    corpus, recipes = Corpus(tmp_path, rng), [random_recipe(rng)]
    corpus.load = corpus._load  # a cache does not pickle
    for _ in range(4):
        recipes.append(changed(recipes[-1], rng, 3))
    outputs, read_again = [], 0
    for number, recipe in enumerate(recipes):
        is_last = number == len(recipes) - 1
        ranks, workers, steps = 1 if is_last else rng.randint(1, 3), rng.randint(0, 2), rng.choice([0, 1, 6])

        def run(rank, recipe=recipe, number=number, workers=workers, steps=None if is_last else steps):
            with (
                rs.ResumableLoader(recipe.stream(corpus), 2, workers, list, drop_last=steps is not None) as loader,
                reports() as reported,
            ):
                if number:
                    loader.load(tmp_path / f"{number - 1}", allow=EVERYTHING)
                rows = [[int(token) for token in row["input_ids"]] for row in flat(islice(loader, steps))]
                loader.save(tmp_path / f"{number}")
            return rows, sum(reported)

        results = results_on_ranks(ranks, run)
        outputs.append(flat(rows for rows, _ in results))
        read_again += results[0][1]
    packed, others = (flat(each for each, recipe in zip(outputs, recipes) if recipe.packs == kind) for kind in (1, 0))
    counts, partly = used_up(others)
    counts += used_up(packed)[0]
    assert most_uses(packed) <= recipes[0].laps
    assert max(counts.values()) <= recipes[0].laps and partly <= read_again
    always = set.intersection(*(recipe.rows(corpus) for recipe in recipes))
    assert Counter({row: counts[row] for row in always}) == dict.fromkeys(always, recipes[0].laps)


@pytest.mark.parametrize("kind", quick_first(1, ["jsonl", "parquet", "csv.gz", "map-style"]))
@pytest.mark.parametrize("files", [2, 40])
def test_the_state_does_not_grow_over_many_changes(tmp_path, small_reads, kind, files):
    """Loose slices gather until they are enough for an order of their own. With Parquet that takes 175 changes."""
    small_reads(2000)
    count = 400 if kind == "parquet" else 100
    dataset, rng = source(tmp_path, kind, [80 * count // files] * files, group=100), random.Random(0)
    found, sizes, state = [], [], None
    for change in range(count + 1):
        stream = rs.resumable(dataset, lanes=(4, 1, 3, 5, 2)[change % 5])
        stream = stream.shuffle(seed=change, buffer_size=rng.choice([20, 40]), max_buffer_input_shards=3)
        if state:
            stream.load_state_dict(state, allow=EVERYTHING)
        found += ids(islice(stream, 30 if change < count else 0))
        state = stream.state_dict()
        sizes.append(len(json.dumps(state)))
    half, fifth = count // 2, count // 5
    assert max(sizes[half:]) <= 1.1 * max(sizes[:half]), sizes[::5]
    assert sum(sizes[4 * fifth :]) <= 1.1 * sum(sizes[fifth : 2 * fifth]), sizes[::5]
    assert sorted(found + ids(stream)) == list(range(80 * count))


def test_the_ledger_of_a_large_buffer_is_small(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [3000] * 12, rows=lambda n, start: text_rows(n, 200, start)))
    stream = rs.resumable(dataset.shuffle(seed=0, buffer_size=10_000).map(dict, batched=True)).map(dict)
    sizes = [len(json.dumps(stream.state_dict()["lanes"]["0"]["ledger"])) for n, _ in enumerate(stream) if n % 499 == 0]
    assert 1000 < max(sizes) < 4000
