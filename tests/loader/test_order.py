"""The same rows at every step, on any layout."""

import json
import os
import random
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from datasets import interleave_datasets
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from resumable_streams.core.round_robin import shares_of
from resumable_streams.loader import order
from resumable_streams.storage.settings import HEAD
from tests.support.data import batch_ids, flat, load, text_rows, through_json, write_shards
from tests.support.marks import quick_first, ranks_end_apart
from tests.support.ranks import results_on_ranks

GLOBAL_BATCH = 12


def pretraining(a, b, lanes):
    mixed = interleave_datasets([load(a), load(b)], [0.7, 0.3], seed=1, stopping_strategy="all_exhausted")
    dataset = mixed.shuffle(seed=0, buffer_size=11).filter(lambda row: row["id"] % 5)
    dataset = dataset.map(
        lambda rows: {"input_ids": [[i] * (1 + i % 9) for i in rows["id"]]}, batched=True, batch_size=7
    )
    return rs.resumable(dataset, lanes=lanes).pack(6)


def optimizer_steps(loader, accumulation, count=None):
    batches = [batch["input_ids"].tolist() for batch in islice(loader, count and count * accumulation)]
    return [flat(batches[at : at + accumulation]) for at in range(0, len(batches), accumulation)]


@pytest.mark.parametrize(("seed", "lanes"), quick_first(2, list(enumerate([1, 2, 3, 5, 8, 12, None, 7]))))
def test_chains_of_layouts(tmp_path, seed, lanes):
    rng = random.Random(seed)
    a, b = write_shards(tmp_path, "jsonl", [150, 11, 260]), write_shards(tmp_path, "parquet", [90], 1000, "b", group=45)
    found, folder = [], tmp_path / "checkpoint"
    for leg in range(5):
        world_size, workers, count = rng.randint(1, 4), rng.randint(0, 3), rng.randint(1, 7) if leg < 4 else None
        size = rng.choice([size for size in (1, 2, 3, 4, 6, 12) if GLOBAL_BATCH % (size * world_size) == 0])

        def run(
            rank, leg=leg, size=size, workers=workers, count=count, accumulation=GLOBAL_BATCH // size // world_size
        ):
            with rs.ResumableLoader(pretraining(a, b, lanes), size, workers, timeout=60) as loader:
                if leg:
                    loader.load(folder)
                steps = optimizer_steps(loader, accumulation, count)
                loader.save(folder)
                return steps

        found += [sorted(flat(step)) for step in zip(*results_on_ranks(world_size, run), strict=True)]
    used = json.loads((folder / "data_state.json").read_text())["state"]["lane_count"]
    expected = [sorted(step) for step in optimizer_steps(rs.ResumableLoader(pretraining(a, b, used), GLOBAL_BATCH), 1)]
    assert len(expected) > 25
    assert found[:-1] == expected[:-1] and all(row in found[-1] for row in expected[-1])  # its rows may be repeated


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_unequal_shards_end_together_and_are_read_once(server, kind):
    paths = write_shards(server.root, kind, [10, 11, 500], rows=text_rows)
    features = load(paths)._resolve_features().features
    dataset = load(server.urls(paths), features=features)
    server.reset()

    def run(rank):
        loader = rs.ResumableLoader(dataset, 4, 1, timeout=60, drop_last=True)
        return batch_ids(loader), loader.state_dict()

    batches, states = zip(*results_on_ranks(3, run))
    assert server.settle() < 1.05 * sum(map(os.path.getsize, paths)) + 3 * 3 * HEAD
    assert [len(each) for each in batches] == [521 // 12] * 3
    rest = rs.ResumableLoader(dataset, 4)
    rest.load_state_dict(rs.merge_states(states))
    assert sorted(flat(flat(batches)) + flat(batch_ids(rest))) == list(range(521))


def test_tensor_parallel_replicas_get_the_same_rows(tmp_path):
    files = write_shards(tmp_path, "jsonl", [30, 7])

    def run(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        with rs.ResumableLoader(load(files).shuffle(buffer_size=5), 3, group=groups[rank % 2], timeout=60) as loader:
            return flat(batch_ids(loader))

    found = results_on_ranks(4, run)
    assert found[0] == found[1] and found[2] == found[3] and len({*found[0], *found[2]}) == 37


def test_distributed_checkpoint_across_a_change_of_world_size(tmp_path):
    files = write_shards(tmp_path, "jsonl", [40, 20])

    def run(rank, saving):
        with rs.ResumableLoader(load(files).shuffle(seed=0, buffer_size=5), 2, timeout=60) as loader:
            state = {"weights": torch.ones(2), "data": rs.CheckpointEntry(loader)}
            if not saving:
                dcp.load(state, checkpoint_id=tmp_path / "dcp")
            found = flat(batch_ids(islice(loader, 6 if saving else None)))
            if saving:
                dcp.save(state, checkpoint_id=tmp_path / "dcp")
            return found

    found = results_on_ranks(2, lambda rank: run(rank, True)) + results_on_ranks(3, lambda rank: run(rank, False))
    assert sorted(flat(found)) == list(range(60))


@pytest.mark.parametrize("workers", [0, 2])
@ranks_end_apart
@pytest.mark.filterwarnings("ignore:There are 2 lanes for 3")
def test_states_of_the_stock_loader(tmp_path, workers):
    dataset, seen, states = load(write_shards(tmp_path, "jsonl", [40, 20])).shuffle(seed=0, buffer_size=5), [], []
    for rank in range(2):
        stock = StatefulDataLoader(rs.resumable(dataset, rank=rank, world_size=2), 3, num_workers=workers)
        seen += flat(batch_ids(islice(stock, 3)))
        states.append(through_json(stock.state_dict()))
        list(stock)
    loader = rs.ResumableLoader(dataset, 7, 3)
    with pytest.raises(rs.StateMismatchError, match="load the whole job's state"):
        loader.load_state_dict(states[0])
    loader.load_state_dict(rs.merge_states(states))
    assert sorted(seen + flat(batch_ids(loader))) == list(range(60))


def test_ranks_without_a_process_group_and_merge_states(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [80]))
    loaders = [rs.ResumableLoader(rs.resumable(dataset, lanes=4, rank=rank, world_size=2), 3) for rank in range(2)]
    expected = batch_ids(rs.ResumableLoader(rs.resumable(dataset, lanes=4), 6))
    early = loaders[0].state_dict()
    assert [sorted(flat(step)) for step in zip(*(batch_ids(islice(each, 3)) for each in loaders))] == list(
        map(sorted, expected[:3])
    )
    with pytest.raises(rs.StateMismatchError, match=r"lack the lanes \[1, 3\]"):
        rs.merge_states([loaders[0].state_dict()])
    with pytest.raises(rs.StateMismatchError, match="different steps"):
        rs.merge_states([early, loaders[1].state_dict()])
    whole = rs.ResumableLoader(dataset, 6)
    loaders[0].save(tmp_path / "saved")
    with pytest.raises(rs.StateMismatchError, match=r"rank-00001-of-00002\.json is missing"):
        whole.load(tmp_path / "saved")
    loaders[1].save(tmp_path / "saved")
    whole.load(tmp_path / "saved")
    assert batch_ids(whole) == expected[3:]
    with pytest.raises(rs.ResumableError, match="must divide the 3 lanes"):
        next(iter(rs.ResumableLoader(rs.resumable(dataset, lanes=3, rank=0, world_size=2))))


@pytest.mark.parametrize("world_size", [1, 3])
def test_skip_reaches_the_same_step_without_maps_or_collating(tmp_path, world_size):
    files = write_shards(tmp_path, "csv", [10, 300, 25])

    def run(rank):
        mapped, collated = [], []
        dataset = (
            load(files).shuffle(seed=0, buffer_size=9).map(lambda row: mapped.append(1) or {"noise": random.random()})
        )

        def make():
            return rs.ResumableLoader(
                rs.resumable(dataset, lanes=4), 2, collate_fn=lambda rows: collated.append(1) or rows, timeout=60
            )

        unbroken, loader = list(make()), make()
        head = list(islice(loader, 3))
        mapped.clear(), collated.clear()
        assert loader.skip(37) == 37 and not mapped and not collated
        assert head + list(islice(loader, 5)) == unbroken[:3] + unbroken[40:45]
        assert loader.skip(1000) == len(unbroken) - 45 and list(loader) == []

    results_on_ranks(world_size, run)


def test_skip_loads_no_item_of_map_style_data():
    loaded = []

    class Items:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            loaded.append(index)
            return {"id": index}

    loader = rs.ResumableLoader(rs.resumable(Items(), lanes=3).map(dict), 4)
    loaded.clear()  # a sample, by which a resume knows the data
    loader.skip(10**8)
    assert not loaded and batch_ids(islice(loader, 1)) == [list(range(4 * 10**8, 4 * 10**8 + 4))]


def test_the_order_arithmetic_against_a_plain_loop():
    for seed in range(300):
        rng = random.Random(seed)
        sizes, turn = [rng.randint(0, 6) for _ in range(rng.randint(1, 7))], rng.randint(0, 7)
        turn, left, expected = turn % (len(sizes) + 1), list(sizes), []
        for lane in [(turn + i) % len(sizes) for i in range(7 * len(sizes))]:
            expected += [lane] * (left[lane] > 0)
            left[lane] -= 1
        lanes, waiting = order.sequence(np.array([order.report(size, order.ENDED) for size in sizes]), turn)
        assert lanes.tolist() == expected and waiting is None
        count = rng.randint(0, len(expected))
        shares, after = shares_of(count, np.array(sizes), turn)
        assert shares.tolist() == [expected[:count].count(lane) for lane in range(len(sizes))]
        assert after == (expected[count - 1] + 1 if count else turn)
    even = np.arange(24).reshape(2, 12) % 6 % 3
    assert (order.destinations(even, 3) == even).all()
    assert order.destinations(np.array([[0, 0, 0, 2, 0, 0]]), 3).tolist() == [[0, 0, 1, 2, 1, 2]]


@pytest.mark.parametrize(("lanes", "rows"), [(1, 25), (3, 25), (4, 34), (3, 24), (2, 2)])
def test_uneven_batches_give_every_row(tmp_path, lanes, rows):
    files = write_shards(tmp_path, "jsonl", [rows - 1, 1])

    def read(rank):
        with rs.ResumableLoader(rs.resumable(load(files), lanes=lanes), 4, even_batches=False) as loader:
            return batch_ids(loader), batch_ids(loader), loader.progress().rows

    results = results_on_ranks(3, read)
    batches = flat(first for first, _, _ in results)
    assert sorted(flat(batches)) == list(range(rows)) and all(1 <= len(batch) <= 4 for batch in batches)
    assert all(first == second and count == rows for first, second, count in results)


def test_the_last_rows_come_on_several_ranks_and_all_ranks_have_a_batch():
    def run(rank):
        options = [(14, {}), (22, {}), (13, {}), (13, {"even_batches": False}), (22, {"drop_last": True})]
        return [list(rs.ResumableLoader(range(rows), 4, 0, list, timeout=60, **each)) for rows, each in options]

    found = list(zip(*results_on_ranks(3, run)))
    sizes = [[list(map(len, of_rank)) for of_rank in case] for case in found]
    assert sizes == [[[4, 1]] * 3, [[4, 4], [4, 3], [4, 3]], [[4, 1]] * 3, [[4, 1], [4], [4]], [[4]] * 3]
    rows = [sorted(flat(flat(case))) for case in found]
    assert rows[:4] == [[*range(13), 12, 13], list(range(22)), [*range(13), 12, 12], list(range(13))]
