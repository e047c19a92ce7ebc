"""Measuring the token shares of a mix of short, medium and long documents."""

from functools import cache

import datasets
import numpy as np

import resumable_streams as rs
from tests.support.tokens import lengths_around

MEANS = {"web": 10, "code": 30, "math": 200}
EARLY, LATE = {"web": 0.7, "code": 0.2, "math": 0.1}, {"web": 0.2, "code": 0.3, "math": 0.5}


@cache
def _source(number, mean):
    def tokens(batch):
        return {"input_ids": list(map(range, batch["length"])), "source": [number] * len(batch["length"])}

    table = datasets.Dataset.from_dict({"length": lengths_around(mean, 50_000, number)})
    return rs.resumable(table).map(tokens, batched=True, batch_size=128)


def worst_miss(schedule, lanes, total, stretches):
    """The largest difference of a source's share from its weight. `stretches` are in hundredths of `total` tokens."""
    sources = {name: _source(number, mean) for number, (name, mean) in enumerate(MEANS.items())}
    count, sums = 0, [[0] * len(MEANS) for _ in range(100)]
    for row in rs.mix(sources, schedule, by="tokens", lanes=lanes):
        if count >= total:
            break
        sums[count * 100 // total][row["source"]] += len(row["input_ids"])
        count += len(row["input_ids"])
    misses = []
    for start, stop in stretches:
        found, weights = np.sum(sums[start:stop], axis=0), schedule.at((start + stop) * total / 200)
        misses += [abs(tokens / found.sum() - weights[name]) for name, tokens in zip(MEANS, found)]
    return max(misses)


def around_a_step(lanes, total):
    """Lanes take turns by rows, so they reach the step at slightly different times. That stretch is left out."""
    return worst_miss(rs.Schedule({0: EARLY, total / 2: LATE}), lanes, total, [(0, 45), (58, 100)])


def along_a_ramp(lanes, total):
    quarters = [(0, 25), (25, 50), (50, 75), (75, 100)]
    return worst_miss(rs.Schedule({0: EARLY, total: LATE}, ramp=True), lanes, total, quarters)
