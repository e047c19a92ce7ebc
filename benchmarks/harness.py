"""Data, a server in a process of its own, timing and tables."""

import gc
import multiprocessing
import statistics
import time
from collections import deque
from contextlib import contextmanager
from itertools import groupby, islice
from multiprocessing.managers import BaseManager
from pathlib import Path

import resumable_streams as rs
from tests.support.data import encode, text_rows
from tests.support.server import FileServer

folder = Path("build/benchmarks")


def rows_of_length(count, length, start=0):
    return [
        {**row, "url": f"https://example.org/{row['id']}", "score": row["id"] / 7}
        for row in text_rows(count, length, start)
    ]


def shards(kind, rows, length=2700, count=1, group=1000, **options):
    """`count` files of real text, each of `rows` rows of about `length` bytes. They are kept between runs."""
    place = folder / "data" / "-".join(map(str, [kind, rows, length, count, group, *options]))
    place.mkdir(parents=True, exist_ok=True)
    paths = [place / f"part-{number:03d}.{kind}" for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            path.with_name("partial").write_bytes(
                encode(rows_of_length(rows, length, number * rows), kind, group, **options)
            )
            path.with_name("partial").rename(path)
    return list(map(str, paths))


class _Manager(BaseManager):
    pass


_Manager.register(
    "server", lambda *arguments: FileServer(*arguments).__enter__(), exposed=("urls", "reset", "settle", "fail_every")
)


@contextmanager
def serving(latency=0.01, rate=100e6):
    """`rate` is in bytes a second for each connection."""
    with _Manager(ctx=multiprocessing.get_context("fork")) as manager:
        yield manager.server(folder, latency, rate)


def timed(call, clock=time.perf_counter):
    gc.collect()
    start = clock()
    result = call()
    return clock() - start, result


def median_time(call, runs=3):
    return statistics.median(timed(call)[0] for _ in range(runs))


def side_by_side(calls, runs=5, clock=time.perf_counter):
    """The median time of each call. They take turns, so that a slow spell of the machine hits all."""
    times = [{name: timed(call, clock)[0] for name, call in calls.items()} for _ in range(runs)]
    return {name: statistics.median(each[name] for each in times) for name in calls}


def drain(rows):
    deque(rows, maxlen=0)


def states_at(stream, stops):
    """The state of a stream, ours or that of `datasets`, after each number of rows."""
    rows, states = iter(stream), []
    for before, stop in zip([0, *stops], stops):
        drain(islice(rows, stop - before))
        states.append(stream.state_dict())
    return states


def first_row_of_ours(dataset, state):
    stream = rs.resumable(dataset)
    stream.load_state_dict(state)
    return next(iter(stream))


def first_row_of_datasets(dataset, state):
    dataset.load_state_dict(state)
    rows = iter(dataset)
    return next(rows), rows  # closing the iterator is not timed


def tables(rows):
    """Markdown, with a new table wherever the columns change."""

    def cell(value):
        return (
            value
            if isinstance(value, str)
            else f"{value:,.0f}"
            if value >= 100 or isinstance(value, int)
            else f"{value:.3g}"
        )

    parts = []
    for columns, group in groupby(rows, tuple):
        lines = [columns, ["---"] * len(columns), *([cell(value) for value in row.values()] for row in group)]
        parts.append("".join(f"| {' | '.join(line)} |\n" for line in lines))
    return "\n".join(parts)
