"""The main use, end to end: ranks with workers read a corpus from the Hub, are killed, and resume."""

import json
import multiprocessing
import os
import signal

import datasets
import pytest
import torch.distributed as dist

import resumable_streams as rs
from tests.support.corpora import essence, write_corpus
from tests.support.data import flat
from tests.support.hub import COMMIT, REPO, point_at
from tests.support.ranks import results_on_ranks

FILES, ROWS_A_FILE, BATCH, SAVE_EVERY = 12, 400, 20, 25


def train(address, folder, run, killed_at=None):
    """A rank's training loop. It writes each step's rows to a file as it goes, since a killed rank returns nothing."""

    def on_rank(rank):
        point_at(address, folder / f"home-{rank}", pytest.MonkeyPatch())
        dataset = datasets.load_dataset(REPO, data_files="**/*.jsonl.zst", split="train", streaming=True)
        stream = rs.resumable(dataset.shuffle(seed=0, buffer_size=100))
        with rs.ResumableLoader(stream, BATCH, 2, collate_fn=list) as loader:
            checkpoint = folder / "checkpoint"
            first = loader.load(checkpoint)["step"] if run != "unbroken" and checkpoint.exists() else 0
            for step, rows in enumerate(loader, first + 1):
                (folder / f"{run}-{step:04d}-{rank}.json").write_text(json.dumps(rows))
                if step == killed_at:
                    dist.barrier()
                    for pid in [*(worker.pid for worker in multiprocessing.active_children()), os.getpid()]:
                        os.kill(pid, signal.SIGKILL)
                if killed_at and step % SAVE_EVERY == 0:
                    loader.save(checkpoint, extra={"step": step})
        return first

    return results_on_ranks(2, on_rank)


def batches_of(folder, run):
    """By step and rank."""
    return {path.stem.partition("-")[2]: json.loads(path.read_text()) for path in sorted(folder.glob(f"{run}-*.json"))}


@pytest.mark.heavy
def test_two_ranks_with_workers_are_killed_and_lose_and_repeat_nothing(hub, tmp_path):
    _, rows = write_corpus(hub.root / COMMIT, "dclm", FILES, ROWS_A_FILE, length=1500)
    assert train(hub.address, tmp_path, "unbroken") == [0, 0]

    trained, limited = {}, 0
    for run, killed_at, results in (("killed", 58, [None, None]), ("resumed", None, [50, 50])):
        hub.reset()
        hub.limit(api=1000, resolvers=6, window=1)  # fewer than a start needs
        assert train(hub.address, tmp_path, run, killed_at) == results
        trained |= batches_of(tmp_path, run)  # the steps after a checkpoint are made again
        limited += hub.rate_limited
        # load_dataset reads the first file itself, on each rank.
        assert [count for _, count in sorted(hub.resolves.items())[1:]] == [1] * (FILES - 1)

    assert limited and not hub.cdn.refusals
    assert trained == batches_of(tmp_path, "unbroken")
    found = sorted(map(essence, flat(trained.values())), key=lambda row: row["text"])
    assert found == sorted(rows, key=lambda row: row["text"])


def test_one_rank_can_make_the_api_calls_for_all(hub, tmp_path):
    _, rows = write_corpus(hub.root / COMMIT, "dclm", 4, 10)
    address = hub.address

    def wrapped():
        dataset = datasets.load_dataset(REPO, data_files="**/*.jsonl.zst", split="train", streaming=True)
        return rs.resumable(dataset.shuffle(seed=0))

    def on_rank(rank):
        point_at(address, tmp_path / f"home-{rank}", pytest.MonkeyPatch())
        streams = [wrapped() if rank == 0 else None]
        dist.broadcast_object_list(streams)
        return [row["text"] for row in flat(rs.ResumableLoader(streams[0], 2, collate_fn=list))]

    wrapped()
    of_one_rank = hub.api_calls
    hub.reset()
    assert sorted(flat(results_on_ranks(2, on_rank))) == sorted(row["text"] for row in rows)
    assert 0 < hub.api_calls <= of_one_rank
