"""ResumableLoader in one process."""

import multiprocessing
import os
import random
import signal
from itertools import islice

import pytest
import torch

import resumable_streams as rs
from tests.support.data import batch_ids, flat, ids, load, write_shards
from tests.support.ranks import results_on_ranks


@pytest.fixture
def dataset(tmp_path):
    return load(write_shards(tmp_path / "data", "jsonl", [20, 3, 30])).shuffle(seed=0, buffer_size=6)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_order_is_the_streams_and_every_state_resumes(dataset, workers):
    loader = rs.ResumableLoader(rs.resumable(dataset, lanes=3), 4, workers, prefetch_factor=3, pin_memory=True)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches += batch_ids([batch])
        states.append(loader.state_dict())
    assert flat(batches) == ids(rs.resumable(dataset, lanes=3))
    for stop, state in enumerate(states):
        resumed = rs.ResumableLoader(dataset, 4)
        resumed.load_state_dict(state)
        assert batch_ids(resumed) == batches[stop:]


def test_passes_epochs_and_peek(dataset):
    loader = rs.ResumableLoader(dataset, 5, drop_last=True)
    peeked, head = batch_ids([loader.peek()]), batch_ids(islice(loader, 3))
    peeked += batch_ids([loader.peek()])
    first = head + batch_ids(loader)
    assert len(first) == 10 and peeked == [first[0], first[3]]
    ended = loader.state_dict()
    assert loader.dataset.epoch == 1
    unasked = batch_ids(loader)
    loader.set_epoch(0)
    assert batch_ids(loader) == first
    loader.set_epoch(1)
    head, middle = batch_ids(islice(loader, 2)), loader.state_dict()
    second = head + batch_ids(loader)
    assert unasked == second != first
    for state, epoch, expected in ((ended, 0, first), (ended, 1, second), (middle, 0, second[2:])):
        resumed = rs.ResumableLoader(dataset, 5, drop_last=True)
        resumed.load_state_dict(state)
        resumed.set_epoch(epoch)
        assert batch_ids(resumed) == expected


def test_a_state_loaded_into_the_stream_is_used(dataset):
    stream = rs.resumable(dataset)
    rows = iter(stream)
    next(rows)
    other = rs.resumable(dataset)
    other.load_state_dict(stream.state_dict())
    assert flat(batch_ids(rs.ResumableLoader(other, 4))) == ids(rows)


def test_a_random_collate_fn_gives_the_same_batches_in_any_process(dataset):
    def collate(rows):
        return ids(rows), torch.rand(2).tolist(), random.random(), os.getpid()

    torch.manual_seed(0)
    untouched = torch.get_rng_state()
    inline, pooled = (
        list(rs.ResumableLoader(rs.resumable(dataset, lanes=2), 2, 2, collate, collate_in=place))
        for place in ("main", "workers")
    )
    assert [batch[:3] for batch in inline] == [batch[:3] for batch in pooled]
    assert len({batch[2] for batch in inline}) == len(inline)
    assert {batch[3] for batch in inline} == {os.getpid()} and os.getpid() not in {batch[3] for batch in pooled}
    assert torch.equal(torch.get_rng_state(), untouched)


def test_workers_are_set_up_outlive_sigterm_and_end_on_close(dataset, tmp_path):
    others = set(multiprocessing.active_children())
    with rs.ResumableLoader(
        dataset.repeat(None), 4, 2, worker_init_fn=lambda i: (tmp_path / f"worker{i}").touch()
    ) as loader:
        list(islice(loader, 5))
        workers = set(multiprocessing.active_children()) - others
        for worker in workers:
            os.kill(worker.pid, signal.SIGTERM)
        assert len(list(islice(loader, 300))) == 300
    assert len(workers) == len(list(tmp_path.glob("worker*"))) == 2 and not any(worker.is_alive() for worker in workers)


def test_buffers_stay_flat_when_workers_own_unequal_lanes(dataset):
    with rs.ResumableLoader(rs.resumable(dataset.repeat(None), lanes=5), 8, 3) as loader:
        held = [
            sum(len(each.rows) for each in loader._running._steps._supply.buffers.values())
            for _ in islice(loader, 3000)
        ]
    assert max(held[2000:]) <= max(held[:1000]) < 500


def test_save_is_atomic_and_a_damaged_file_is_named(dataset, tmp_path):
    loader, folder = rs.ResumableLoader(dataset, 4), tmp_path / "saved"
    with pytest.raises(rs.StateMismatchError, match=r"data_state\.json is missing"):
        loader.load(folder)
    expected = batch_ids(rs.ResumableLoader(dataset, 4))
    list(islice(loader, 2))
    loader.save(folder, extra={"step": 2})
    next(iter(loader))

    def killed_while_saving():
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        loader.save(folder)

    process = multiprocessing.get_context("fork").Process(target=killed_while_saving)
    process.start(), process.join()
    assert process.exitcode == -signal.SIGKILL
    assert loader.load(folder) == {"step": 2} and batch_ids(loader) == expected[2:]
    (path := folder / "data_state.json").write_bytes(path.read_bytes()[:200])
    with pytest.raises(rs.StateMismatchError, match=r"data_state\.json is cut off"):
        loader.load(folder)


def test_progress_goes_by_bytes(tmp_path):
    loader = rs.ResumableLoader(rs.resumable(load(write_shards(tmp_path, "jsonl", [60_000] * 2)), lanes=2), 3000)
    for number, _ in enumerate(loader, 1):
        assert loader.progress().rows == 3000 * number
        assert loader.progress().share == pytest.approx(number / 40, abs=0.07)


@pytest.mark.parametrize(("sizes", "expected"), [((64, 4, 2), 8), ((12, 4, 3), 1)])
def test_accumulation_steps(sizes, expected):
    assert rs.accumulation_steps(*sizes) == expected
    with pytest.raises(rs.StateMismatchError, match=r"on 3 ranks, micro-batch x accumulation = 1 x 4, 2 x 2, 4 x 1"):
        rs.accumulation_steps(12, 3, 3)


def test_torchs_default_device_and_collate_table_are_left_alone(tmp_path):
    files = write_shards(tmp_path, "jsonl", [9, 3, 8])

    def run(rank):
        dataset = load(files)
        torch.set_default_device("meta")  # stands for a GPU
        with rs.ResumableLoader(rs.resumable(dataset, lanes=3), 2, collate_fn=list) as loader:
            found = [row["id"] for batch in loader for row in batch]
            loader.save(tmp_path / "saved")
        return found

    assert sorted(row for found in results_on_ranks(2, run) for row in found) == list(range(20))
    assert "resumable" not in str(torch.utils.data._utils.collate.default_collate_fn_map)


@pytest.mark.parametrize("sets_epochs", [True, False])
def test_the_loop_over_epochs_goes_on_after_a_save_at_an_epochs_end(dataset, tmp_path, sets_epochs):
    def job(folder, killed_after=None):
        stream, passes = rs.resumable(dataset), []
        loader = rs.ResumableLoader(stream, 5)
        if folder.exists():
            loader.load(folder)
        for epoch in range(stream.epoch, 3):
            if sets_epochs:
                loader.set_epoch(epoch)
            passes.append(str(batch_ids(loader)))
            loader.save(folder)
            if epoch == killed_after:
                break
        return passes

    unbroken, folder = job(tmp_path / "unbroken"), tmp_path / "killed"
    assert len(set(unbroken)) == 3 and [job(folder, 0), job(folder), job(folder)] == [unbroken[:1], unbroken[1:], []]


def test_another_loader_of_the_stream_does_not_move_this_one_to_its_next_epoch(dataset):
    stream = rs.resumable(dataset)
    training, evaluation = rs.ResumableLoader(stream, 5), rs.ResumableLoader(stream, 5)
    head, expected = batch_ids(islice(training, 3)), batch_ids(evaluation)
    assert batch_ids(evaluation) != expected and head + batch_ids(training) == expected
