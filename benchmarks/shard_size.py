"""Resume time and peak memory with shards ten times the size, and with ten times the shards."""

import multiprocessing
import statistics
import threading
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import psutil

import resumable_streams as rs
from tests.support.data import load

from .harness import drain, first_row_of_ours, serving, shards, states_at, timed


def watched(work):
    """The peak resident memory in MB, and the most open files and sockets, while `work` runs."""
    process, done, peaks = psutil.Process(), threading.Event(), [0, 0]

    def watch():
        while not done.wait(0.003):
            peaks[:] = max(peaks[0], process.memory_info().rss / 1e6), max(peaks[1], process.num_fds())

    threading.Thread(target=watch).start()
    work()
    done.set()
    return peaks


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resumed(urls, features, states):
    dataset = load(urls, features=features)
    first_row_of_ours(dataset, states[0])
    seconds = statistics.median(timed(lambda s=state: first_row_of_ours(dataset, s))[0] for state in states)
    stream = rs.resumable(dataset)
    stream.load_state_dict(states[0])
    return seconds, watched(lambda: drain(stream))[0]


def read_through(urls, features):
    stream = rs.resumable(load(urls, features=features).shuffle(seed=0, buffer_size=1000))
    return watched(lambda: drain(islice(stream, None)))


def run():
    with serving() as server:
        for kind, rows in (("jsonl", 10_000), ("parquet", 20_000), ("jsonl.gz", 13_000), ("csv", 10_000)):
            results = []
            for count in (rows, 10 * rows):
                dataset = load(paths := shards(kind, count))
                states = states_at(rs.resumable(dataset), [int(count * share / 100) for share in range(81, 95, 2)])
                results.append(in_a_new_process(resumed, server.urls(paths), dataset.features, states))
            (small_time, small_peak), (large_time, large_peak) = results
            yield {
                "format": kind,
                "rows a shard": f"{rows:,} and {10 * rows:,}",
                "resume ms": f"{small_time * 1e3:.0f} and {large_time * 1e3:.0f}",
                "time ratio": large_time / small_time,
                "peak MB": f"{small_peak:.0f} and {large_peak:.0f}",
                "memory ratio": large_peak / small_peak,
            }
        for kind in ("jsonl", "parquet"):
            paths = shards(kind, 600, count=200, group=200)
            few, many = (
                in_a_new_process(read_through, server.urls(paths[:n]), load(paths).features) for n in (20, 200)
            )
            yield {
                "format": kind,
                "peak MB at 20 and 200 shards": f"{few[0]:.0f} and {many[0]:.0f}",
                "open files and sockets": f"{few[1]} and {many[1]}",
            }
