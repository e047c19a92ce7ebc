"""100 SIGKILLs at random moments, over a server on which every seventh request fails."""

import logging
import multiprocessing
import os
import random
import shutil
import signal
import time

import resumable_streams as rs
from tests.support.data import load

from . import harness
from .harness import serving, shards

KILLS = 100
_fork = multiprocessing.get_context("fork")


def make_loader(dataset, workers):
    stream = rs.resumable(dataset.shuffle(seed=0, buffer_size=200), lanes=3, retry=rs.Retry(60, 0.01, stall=0.2))
    return rs.ResumableLoader(stream, 16, workers, lambda rows: [row["id"] for row in rows])


def job(dataset, folder, workers, started, saving):
    """Logs each batch as a model would absorb it. A resume takes the log back to the checkpoint."""
    os.setpgid(0, 0)
    logging.getLogger("resumable_streams").setLevel(logging.ERROR)
    loader = make_loader(dataset, workers)
    length = loader.load(folder)["log"] if (folder / "data_state.json").exists() else 0
    with open(folder / "log", "a", buffering=1) as log:
        log.truncate(length)
        for step, batch in enumerate(loader, 1):
            print(*batch, file=log)
            started.value = True
            if step % 3 == 0:
                saving.value = True
                loader.save(folder, extra={"log": log.tell()})
                saving.value = False
            time.sleep(0.002)


def run():
    folder, rng = harness.folder / "soak", random.Random(0)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    paths = [*shards("jsonl", 600, count=200, group=200)[:60], *shards("jsonl.gz", 13_000), *shards("jsonl", 10_000)]
    started, saving, during_a_save = _fork.RawValue("b"), _fork.RawValue("b"), 0
    with serving(latency=0.002) as server:
        dataset = load(server.urls(paths))
        server.fail_every(7)
        for kill in range(KILLS + 1):
            started.value = saving.value = False
            process = _fork.Process(target=job, args=(dataset, folder, rng.randint(0, 3), started, saving))
            process.start()
            if kill < KILLS:
                while not started.value and process.is_alive() and kill % 10:  # every tenth dies while starting up
                    time.sleep(0.005)
                time.sleep(0.02 + rng.random() * 0.15)
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            assert process.exitcode == (-signal.SIGKILL if kill < KILLS else 0)
            during_a_save += saving.value
    found = list(map(int, (folder / "log").read_text().split()))
    expected = [row for batch in make_loader(load(paths), 0) for row in batch]
    assert found == expected
    yield {"kills": KILLS, "during a save": during_a_save, "rows": len(found), "the same as an unbroken run": "yes"}
