"""1,000 SIGKILLs at random moments, a change at every tenth, and a server on which every seventh request fails."""

import logging
import multiprocessing
import os
import random
import shutil
import signal
import time
from collections import Counter

from datasets import interleave_datasets

import resumable_streams as rs
from tests.support.data import load, write_shards

from . import harness
from .harness import serving

KILLS = int(os.environ.get("KILLS", 1000))
FILES, ROWS = 30, KILLS * 6  # of each of the three sources, and in each file
_fork = multiprocessing.get_context("fork")


def make_stream(sources, number):
    """Recipe `number`. Files join as the run goes on, and in some recipes a source is away."""
    rng, is_last = random.Random(number), number == KILLS // 10
    parts = [each[FILES if is_last else FILES // 2 + number * 5 * FILES // KILLS] for each in sources]
    parts = parts if is_last else rng.sample(parts, rng.choice([2, 3, 3]))
    weights = [rng.randint(1, 4) for _ in parts]
    weights = [weight / sum(weights) for weight in weights]
    mix = interleave_datasets(parts, weights, 0, stopping_strategy="all_exhausted_without_replacement")
    stream = rs.resumable(mix, lanes=rng.randint(1, 5), retry=rs.Retry(60, 0.01, stall=0.2))
    stream = stream.filter(lambda row: row["id"] % 50) if rng.random() < 0.5 else stream
    stream = stream.shuffle(number, buffer_size=rng.choice([50, 200, 1000]), max_buffer_input_shards=rng.randint(1, 3))
    return stream.map(dict, batched=True, batch_size=rng.choice([7, 100])) if rng.random() < 0.5 else stream


def job(stream, folder, workers, pause, started, saving):
    """Logs each batch as a model would absorb it. A resume takes the log back to the checkpoint."""
    os.setpgid(0, 0)
    logging.getLogger("resumable_streams").setLevel(logging.ERROR)
    loader, length = rs.ResumableLoader(stream(), 16, workers, lambda rows: [row["id"] for row in rows]), 0
    if (folder / "data_state.json").exists():
        length = loader.load(folder, allow={"pipeline", "lanes", "files", "weights"})["log"]
    with open(folder / "log", "a", buffering=1) as log:
        log.truncate(length)
        log.seek(length)
        for step, batch in enumerate(loader, 1):
            print(*batch, file=log)
            started.value = True
            if pause and step % 3 == 0:
                saving.value = True
                loader.save(folder, extra={"log": log.tell()})
                saving.value = False
            time.sleep(pause)


def run():
    folder, rng = harness.folder / "soak", random.Random(0)
    shutil.rmtree(folder, ignore_errors=True)
    kinds = ("jsonl", "jsonl.gz", "parquet")
    paths = [
        write_shards(folder / kind, kind, [ROWS] * FILES, n * ROWS * FILES, group=500) for n, kind in enumerate(kinds)
    ]
    started, saving, during_a_save = _fork.RawValue("b"), _fork.RawValue("b"), 0
    with serving(latency=0.002) as server:
        sources = [{count: load(server.urls(each[:count])) for count in range(FILES // 2, FILES + 1)} for each in paths]
        server.fail_every(7)
        for kill in range(KILLS + 1):
            started.value = saving.value = False
            arguments = (folder, rng.randint(0, 3), 0.002 * (kill < KILLS), started, saving)
            process = _fork.Process(target=job, args=(lambda n=kill // 10: make_stream(sources, n), *arguments))
            process.start()
            os.setpgid(process.pid, process.pid)  # here too, or an early kill could come before the child's own call
            if kill < KILLS:
                while not started.value and process.is_alive() and kill % 7:  # every seventh dies while starting up
                    time.sleep(0.005)
                time.sleep(0.02 + rng.random() * 0.1)
                os.killpg(process.pid, signal.SIGKILL)
                before_the_end = len((folder / "log").read_text().split()) if kill == KILLS - 1 else 0
            process.join()
            assert process.exitcode == (-signal.SIGKILL if kill < KILLS else 0)
            during_a_save += saving.value
    counts = Counter(map(int, (folder / "log").read_text().split()))
    wanted = (row for row in range(len(kinds) * FILES * ROWS) if row % 50)  # a filter may drop the others
    lost = sum(row not in counts for row in wanted)
    repeated = counts.total() - len(counts)
    yield {
        "kills": KILLS,
        "during a save": during_a_save,
        "changes": KILLS // 10,
        "rows": counts.total(),
        "before the last kill": before_the_end,
        "lost": lost,
        "repeated": repeated,
    }
    assert not lost and not repeated
