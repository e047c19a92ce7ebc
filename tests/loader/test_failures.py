"""Nothing hangs: each failure ends in an error that names its cause."""

import multiprocessing
import os
import signal
import time
from itertools import islice

import pytest
import torch.distributed as dist

import resumable_streams as rs
from tests.support.data import batch_ids, flat, load, write_shards
from tests.support.ranks import on_ranks, results_on_ranks

# Far longer than a test may take, so an error that is only a timeout fails the test.
NEVER = 1000


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path, "jsonl", [2000, 2000])


def messages(results):
    assert all(isinstance(each, Exception) for each in results), results
    return [str(each) for each in results]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_lanes_error_is_raised_by_all_at_its_step_and_save_still_works(files, tmp_path, workers):
    def run(rank):
        dataset = load(files).map(lambda rows: {"x": [1 / (i - 2500) for i in rows["id"]]}, batched=True, batch_size=1)
        loader, seen = rs.ResumableLoader(dataset, 4, workers, timeout=NEVER), []
        with pytest.raises(Exception, match="division by zero") as raised:
            for batch in loader:
                seen.append(batch["id"].tolist())
        loader.save(tmp_path / "saved")
        return seen, raised.type

    (first, kind), (second, owners_kind) = results_on_ranks(2, run, 60)
    assert (kind, owners_kind) == (rs.ResumableError, ZeroDivisionError)
    assert len(first) == len(second) and 2496 <= max(flat(second)) < 2500
    loader = rs.ResumableLoader(load(files).map(lambda rows: {"x": [0.0]}, batched=True, batch_size=1), 4)
    loader.load(tmp_path / "saved")
    assert sorted(flat(first + second + batch_ids(loader))) == list(range(4000))


def test_a_rank_that_raises(files):
    def run(rank):
        with rs.ResumableLoader(load(files), 4, 1, timeout=NEVER) as loader:
            for step, _ in enumerate(loader):
                if (rank, step) == (1, 5):
                    raise KeyError("out of luck")

    assert "Rank 1 left its loop with KeyError: 'out of luck'" in messages(on_ranks(3, run, 60))[2]


def test_a_collate_fn_that_raises(files):
    def run(rank):
        list(rs.ResumableLoader(load(files), 4, collate_fn=lambda rows: 1 / rank, timeout=NEVER))

    assert "Rank 0 failed with ZeroDivisionError" in messages(on_ranks(2, run, 60))[1]


def test_a_worker_killed_with_sigkill(files):
    def run(rank):
        with rs.ResumableLoader(load(files), 4, 2, timeout=NEVER) as loader:
            for step, _ in enumerate(loader):
                if (rank, step) == (1, 5):
                    os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)

    assert all("DataLoader worker" in message for message in messages(on_ranks(2, run, 60)))


def test_a_rank_killed_with_sigkill(files):
    def run(rank):
        for step, _ in enumerate(rs.ResumableLoader(load(files), 4, 1, timeout=NEVER)):
            if (rank, step) == (1, 5):
                os.kill(os.getpid(), signal.SIGKILL)

    assert "Another rank has exited or was killed" in str(on_ranks(2, run, 60)[0])


def test_a_rank_that_leaves_early(files):
    def closing(rank):
        with rs.ResumableLoader(load(files), 4, timeout=NEVER) as loader:
            list(islice(loader, 5 if rank else None))

    def lingering(rank):
        loader = rs.ResumableLoader(load(files), 4, timeout=2)
        dist.barrier()
        list(islice(loader, 5 if rank else None))
        time.sleep(3)

    assert "Rank 1 closed its loader while others went on" in str(on_ranks(2, closing, 60)[0])
    assert "may have left the loop early" in str(on_ranks(2, lingering, 60)[0])


def test_a_collective_call_on_rank_0_alone(files, tmp_path):
    def run(rank):
        loader = rs.ResumableLoader(load(files), 4, timeout=NEVER)
        for step, _ in enumerate(loader):
            loader.state_dict(), loader.peek() if rank == 0 and step < 5 else None
            if (rank, step) == (0, 5):
                loader.save(tmp_path / "saved")

    assert all("Rank 0 called save while rank 1 called iterate" in each for each in messages(on_ranks(2, run, 60)))


@pytest.mark.parametrize(
    ("differs", "message"),
    [
        ("seed", "different pipelines: shuffle seed is 0 and 1"),
        ("size", "batch_size=4 and rank 1 has 5"),
        ("epoch", "[epoch, row]"),
    ],
)
def test_ranks_that_differ(files, differs, message):
    def run(rank):
        dataset = load(files).shuffle(seed=rank * (differs == "seed"))
        loader = rs.ResumableLoader(dataset, 4 + rank * (differs == "size"), timeout=NEVER)
        loader.set_epoch(rank * (differs == "epoch"))
        list(loader)

    assert all(message in each for each in messages(on_ranks(2, run, 60)))


@pytest.mark.parametrize("crashed", [0, 1])
def test_a_restart_after_a_crash_before_the_first_batch(files, crashed):
    """As under torchrun, every attempt has the same store. In the second, only one rank reaches its loader."""

    def run(rank):
        list(islice(rs.ResumableLoader(load(files), 4, timeout=NEVER), 1))
        if rank != crashed:
            with pytest.raises(rs.ResumableError, match="Not every rank came"):
                list(rs.ResumableLoader(load(files), 4, timeout=0.2))
        dist.barrier()
        time.sleep(0.1 * (rank != crashed))  # the other rank first finds only the keys that were left over
        return flat(batch_ids(rs.ResumableLoader(load(files), 100, timeout=20)))

    assert sorted(flat(results_on_ranks(2, run, 60))) == list(range(4000))


@pytest.mark.parametrize("fault", ["no such interface", "cannot connect"])
def test_a_gloo_set_up_failure_is_named_on_all_ranks(files, fault):
    def run(rank):
        real = dist.ProcessGroupGloo

        def refused(store, rank, size, timeout):
            if size > 1:
                raise RuntimeError("Gloo connectFullMesh failed with Connection refused")
            return real(store, rank, size, timeout)

        if rank == 1 and fault == "no such interface":
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        elif rank == 1:
            dist.ProcessGroupGloo = refused
        list(rs.ResumableLoader(load(files), 4, timeout=NEVER))

    for message in messages(on_ranks(3, run, 30)):
        assert "Rank 1 could not set up the loader's gloo group" in message and "GLOO_SOCKET_IFNAME" in message


@pytest.mark.parametrize("killed", [False, True])
def test_a_forked_bystander_does_not_hide_a_failure(files, tmp_path, killed):
    def stand_by():
        deadline = time.monotonic() + 60
        while not (tmp_path / "noticed").exists() and time.monotonic() < deadline:
            time.sleep(0.02)

    def run(rank):
        try:
            with rs.ResumableLoader(load(files), 4, timeout=NEVER) as loader:
                for step, _ in enumerate(loader):
                    if (rank, step) == (1, 5):
                        multiprocessing.Process(target=stand_by).start()
                        if killed:
                            os.kill(os.getpid(), signal.SIGKILL)
                        raise KeyError("out of luck")
        finally:
            if rank == 0:
                (tmp_path / "noticed").touch()

    assert ("was killed" if killed else "out of luck") in str(on_ranks(2, run, 30)[0])
