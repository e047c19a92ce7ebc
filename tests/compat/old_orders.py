"""Streams whose order format 3 has changed. `python -m tests.compat.old_orders` saved them, under format 2."""

import json
import shutil
import tempfile
import warnings
from itertools import islice
from pathlib import Path

from datasets import interleave_datasets

import resumable_streams as rs
from tests.compat import cases
from tests.support.data import make_rows

FIXTURE = cases.CORPUS.parent / "v2" / "orders.json"
STOP, MOST_ROWS = 13, 150


def numbered(row, index):
    return {"index": index}


def many_sources():
    sources = {f"s{n}": rs.resumable(cases.plain([n % 5])).shuffle(n, buffer_size=10_000) for n in range(20)}
    return rs.mix(sources, {name: 1 + n % 3 for n, name in enumerate(sources)}, lanes=2)


STREAMS = {
    "a shuffle": lambda: rs.resumable(cases.shuffled(cases.plain()), lanes=2),
    "indices, then a shuffle": lambda: rs.resumable(cases.plain()).map(numbered, with_indices=True).shuffle(1, None, 5),
    "a shuffle, then indices": lambda: rs.resumable(cases.shuffled(cases.plain()), lanes=2).filter(
        lambda row, index: index % 3, with_indices=True
    ),
    "a take of map-style data": lambda: rs.resumable(make_rows(90), lanes=2).shuffle(0).take(40).shuffle(1, None, 4),
    "an interleave": lambda: rs.resumable(interleave_datasets([cases.plain(), cases.files("other/*")]), lanes=3),
    "many sources": many_sources,
}


def rest_of(stream):
    """The rest of this epoch, and the start of the next."""
    found = [[row["id"], row.get("index")] for row in islice(stream, MOST_ROWS)]
    stream.set_epoch(1)
    return found + [[row["id"], row.get("index")] for row in islice(stream, 30)]


def write():
    cases.CORPUS = shutil.copytree(cases.CORPUS, Path(tempfile.gettempdir(), "corpus"), dirs_exist_ok=True)
    warnings.simplefilter("ignore")
    saved = {}
    for name, make in STREAMS.items():
        list(islice(stream := make(), STOP))
        (resumed := make()).load_state_dict(state := stream.state_dict())
        saved[name] = {"state": state, "rows": rest_of(resumed)}
    with FIXTURE.open("x") as file:
        json.dump(saved, file)


if __name__ == "__main__":
    write()
