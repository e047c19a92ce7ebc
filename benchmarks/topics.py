"""Topics in a batch of 32, on 20 shards of one topic each, beside `datasets` with the same arguments."""

import random
import statistics
from bisect import bisect_right
from itertools import accumulate

import resumable_streams as rs
from tests.support.data import load, write_shards

from . import harness


def topics_per_batch(rows, edges):
    topics = [bisect_right(edges, row["id"]) for row in rows]
    counts = [len(set(topics[at : at + 32])) for at in range(0, len(topics) - 31, 32)]
    tenth = len(counts) // 10
    return [
        statistics.mean(part)
        for part in (counts[:tenth], counts[9 * tenth // 2 : 11 * tenth // 2], counts[-tenth:], counts)
    ]


def run():
    rng = random.Random(0)
    for name, sizes in (("equal", [5000] * 20), ("unequal", [rng.randint(2500, 7500) for _ in range(20)])):
        source, edges = (
            load(write_shards(harness.folder / "data" / f"topics-{name}", "jsonl", sizes)),
            list(accumulate(sizes)),
        )
        for buffer_size in (1000, 10_000):
            datasets = [source.shuffle(seed=seed, buffer_size=buffer_size) for seed in range(5)]
            ours, theirs = (
                map(statistics.mean, zip(*(topics_per_batch(wrap(d), edges) for d in datasets)))
                for wrap in (rs.resumable, iter)
            )
            parts = ("first tenth", "middle tenth", "last tenth", "all")
            yield {
                "shards": name,
                "buffer": buffer_size,
                **{part: f"{a:.2f} / {b:.2f}" for part, a, b in zip(parts, ours, theirs)},
            }
