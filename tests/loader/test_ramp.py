"""A batch size that changes inside a run."""

import multiprocessing
import random
import time
from itertools import islice

import pytest
import torch.distributed as dist

import resumable_streams as rs
from resumable_streams.core import watchdog
from resumable_streams.loader import missed_calls
from tests.support.data import flat, ids, load, write_shards
from tests.support.jobs import from_step, job, whole
from tests.support.ranks import on_ranks, results_on_ranks

RAMP = {0: 1, 7: 3, 8: 2, 40: 9, 130: 4}


@pytest.fixture
def dataset(tmp_path):
    return load(write_shards(tmp_path / "data", "jsonl", [90, 7, 104])).shuffle(seed=0, buffer_size=9)


def steps_of(rows, ramp, ranks=1):
    steps, start = [], 0
    while start < len(rows):
        size = ranks * ramp[max(count for count in ramp if count <= start)]
        steps.append(rows[start : start + size])
        start += size
    return steps


def noisy(rows):
    """It uses up the rows, as some collators do."""
    return [row.pop("id") for row in rows], random.random()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_ramp_keeps_the_order_and_every_state_resumes(dataset, workers):
    loader = rs.ResumableLoader(rs.resumable(dataset, lanes=3), RAMP, workers, noisy)
    states, sizes, batches = [loader.state_dict()], [loader.batch_size], []
    for batch in loader:
        batches.append(batch), states.append(loader.state_dict()), sizes.append(loader.batch_size)
    assert [rows for rows, _ in batches] == steps_of(ids(rs.resumable(dataset, lanes=3)), RAMP)
    assert sizes[:-2] == [len(rows) for rows, _ in batches[:-1]]
    for stop in range(workers, len(batches), 4):
        resumed, skipping = (rs.ResumableLoader(rs.resumable(dataset, lanes=3), RAMP, 0, noisy) for _ in range(2))
        resumed.load_state_dict(states[stop])
        assert skipping.skip(stop) == stop and resumed.batch_size == skipping.batch_size == sizes[stop]
        assert resumed.peek() == batches[stop] and list(resumed) == batches[stop:]
        assert next(iter(skipping)) == batches[stop] and skipping.skip(999) == len(batches) - stop - 1


@pytest.mark.parametrize(("ranks", "lanes", "collate_in"), [(1, 3, "workers"), (2, 3, "main"), (3, 6, "main")])
def test_a_size_that_is_set_holds_at_once_and_nothing_starts_again(dataset, ranks, lanes, collate_in):
    def run(rank):
        calls, rng = multiprocessing.Value("i", 0), random.Random(ranks)

        def count(row):
            with calls.get_lock():
                calls.value += 1
            return row

        stream = rs.resumable(dataset.map(count), lanes=lanes, origin_column="origin")
        options = {"even_batches": False, "origins_in_batch": False, "collate_in": collate_in, "timeout": 60}
        batches, ramp, processes = [], {0: 2}, set()
        with rs.ResumableLoader(stream, 2, (rank + 1) % 3, noisy, **options) as loader:
            for batch in loader:
                batches.append(batch), processes.add(frozenset(multiprocessing.active_children()))
                assert len(loader.origins) == len(batch[0])
                if rng.random() < 0.7:
                    loader.batch_size = ramp[loader.progress().rows] = rng.randint(1, 7)
        assert len(processes) == 1
        ramp.pop(201, None)  # only ranks with a last batch have set it
        mapped = calls.value
        assert list(rs.ResumableLoader(stream, ramp, 0, noisy, **options | {"collate_in": "main"})) == batches
        return [rows for rows, _ in batches], ramp, mapped

    batches, ramps, mapped = zip(*results_on_ranks(ranks, run))
    expected = steps_of(ids(rs.resumable(dataset, lanes=lanes)), ramps[0], ranks)
    found = [flat(flat(each[step : step + 1]) for each in batches) for step in range(len(expected))]
    assert len(ramps[0]) > 4 and list(map(sorted, found)) == list(map(sorted, expected)) and sum(mapped) == 201


def test_a_size_that_is_set_around_a_peek(dataset):
    rows = ids(rs.resumable(dataset, lanes=1))
    with rs.ResumableLoader(dataset, 2, 1, noisy) as loader:
        batches = iter(loader)
        list(islice(batches, 5))
        loader.batch_size = 3
        assert loader.peek()[0] == next(batches)[0] == rows[10:13]
        assert loader.peek()[0] == rows[13:16]
        loader.batch_size = 5
        assert flat(found for found, _ in batches) == rows[13:]


def test_a_size_that_is_set_after_a_last_batch_that_another_rank_lacks(dataset):
    def run(rank):
        loader, sizes = rs.ResumableLoader(dataset, 50, 0, len, even_batches=False, timeout=60), []
        for size in loader:
            sizes.append(size)
            loader.batch_size = 50 + (size == 1)
        return sizes

    assert sorted(results_on_ranks(2, run)) == [[50, 50], [50, 50, 1]]


def test_killed_in_a_ramp_and_resumed_on_other_ranks(dataset, tmp_path):
    def training(ranks, workers, resumes=False):
        def train(record):
            ramp = {0: 6 // ranks, 30: 12 // ranks, 100: 18 // ranks}
            with rs.ResumableLoader(rs.resumable(dataset, lanes=4), ramp, workers, ids, timeout=60) as loader:
                first = loader.load(tmp_path / "saved")["step"] if resumes else 0
                for step, batch in enumerate(loader, first):
                    record(step, batch)
                    if step == 6:
                        loader.save(tmp_path / "saved", extra={"step": 7})

        return train

    steps = steps_of(ids(rs.resumable(dataset, lanes=4)), {0: 6, 30: 12, 100: 18})
    expected = dict(enumerate(map(sorted, steps)))
    assert job(tmp_path, 2, training(2, 1), kill_at=10) == ({step: expected[step] for step in range(9)}, None)
    assert whole(job(tmp_path, 3, training(3, 0, resumes=True))) == from_step(expected, 7)


def test_the_count_goes_on_through_a_change_of_lanes(dataset):
    loader = rs.ResumableLoader(rs.resumable(dataset, lanes=3), {0: 2, 20: 5}, 0, ids)
    head = list(islice(loader, 8))
    resumed = rs.ResumableLoader(rs.resumable(dataset, lanes=2), {0: 2, 20: 5}, 0, ids)
    resumed.load_state_dict(loader.state_dict(), allow={"lanes"})
    rest = list(resumed)
    assert list(map(len, rest[:4])) == [2, 2, 5, 5] and sorted(flat(head + rest)) == list(range(201))


def test_a_ramp_that_went_through_json(dataset):
    assert list(rs.ResumableLoader(dataset, {"0": 50, "100": 60}, 0, len)) == [50, 50, 60, 41]


def test_only_epoch_0_ramps(dataset):
    loader = rs.ResumableLoader(dataset, {0: 50, 1e2: 60, 1000: 67}, 0, len)
    assert list(loader) == [50, 50, 60, 41]
    assert loader.batch_size == 67 == next(iter(loader))
    resumed = rs.ResumableLoader(dataset, {0: 50, 1000: 67}, 0, len)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.batch_size == 67 and list(resumed) == [67, 67]
    late = rs.ResumableLoader(dataset, {0: 50, 1000: 67}, 0, len)
    late.set_epoch(1)
    with pytest.warns(rs.ResumableWarning, match="begins with epoch 1"):
        assert list(late) == [67] * 3


@pytest.mark.parametrize("size", [0, 2.5, None, {}, {5: 2}, {0: 2, 9: 0}, {0: 2, -1: 3}, {0: 2, 0.5: 3}, {"x": 2}])
def test_bad_sizes(size):
    with pytest.raises(ValueError, match="Need batch_size >= 1"):
        rs.ResumableLoader([1, 2], size)


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ([2, 2], [3, 4], "batch_size=3 at row 40 and rank 1 has 4 at row 40"),
        ([2, 2], [3, 2], "Rank 0 set batch_size=3 at row 40, and rank 1 went on without"),
        ([{0: 2, 90: 3}, {0: 2, 99: 3}], None, "different mappings"),
    ],
)
def test_ranks_that_differ_are_refused_although_the_model_makes_them_wait(dataset, first, later, message):
    def run(rank):
        missed_calls.IDLE_SECONDS = watchdog.TICK_SECONDS = 0.05
        loader = rs.ResumableLoader(dataset, first[rank], timeout=1000)
        for step, _ in enumerate(loader, 1):
            dist.barrier()
            if step == 10:
                loader.batch_size = later[rank]

    results = on_ranks(2, run, 60)
    assert message in str(results[0]) and isinstance(results[1], Exception)


def test_a_rank_that_is_only_late_to_set_the_size_is_waited_for(dataset):
    def run(rank):
        missed_calls.IDLE_SECONDS = watchdog.TICK_SECONDS = 0.01
        loader, sizes = rs.ResumableLoader(dataset, 2, 0, len, timeout=60), []
        list(islice(loader, 30))
        loader.set_epoch(1)
        for size in islice(loader, 12):
            sizes.append(size)
            if len(sizes) in (10, 11):
                time.sleep(0.2 * rank)
                loader.batch_size = 3
        return sizes

    assert results_on_ranks(2, run) == [[2] * 10 + [3, 3]] * 2
