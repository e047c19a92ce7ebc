"""Peak memory, threads and requests on data that is hard to hold. Each case runs in a new process.

The bound is 3 times the bytes of the windows and batches in use, plus 300 MB. The peak is what reading adds to the
process after its imports; under the loader it is the sum over the process and its worker.
"""

import json
import multiprocessing
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import resumable_streams as rs
from resumable_streams.errors import LimitError
from tests.support.data import load, write_shards
from tests.support.server import FileServer

from . import harness

MB = 1_000_000


class Case(NamedTuple):
    name: str
    paths: list[str]
    rows: int
    """How many are read."""
    row_bytes: int
    remote: bool = False
    lanes: int = 1
    buffer_size: int = 0
    batch_size: int = 0
    """With one, the rows are read through `ResumableLoader` and one worker."""
    features: datasets.Features | None = None

    @property
    def bound(self):
        in_use = self.lanes * max(1, self.buffer_size) + self.batch_size
        return 3 * in_use * self.row_bytes + 300 * MB


def made(name, write):
    """The files that `write` puts in a folder. They are kept between runs."""
    place = harness.folder / "data" / f"memory-{name}"
    if not place.exists():
        (partial := place.with_name("memory-partial-" + name)).mkdir(parents=True, exist_ok=True)
        write(partial)
        partial.rename(place)
    return sorted(map(str, place.iterdir()))


def huge_rows(kind, size, small_pages=True, **options):
    def rows(count, start):
        return ({"id": i, "text": random.Random(i).randbytes(size // 2).hex()} for i in range(start, start + count))

    # Arrow decompresses a page whole, so large pages set a floor of their own.
    pages = {"use_dictionary": False, "write_batch_size": 1} if small_pages else {}
    name = f"{kind}-{size}" + ("" if small_pages else "-default")
    paths = made(name, lambda folder: write_shards(folder, kind, [20] * 10, rows=rows, group=20, **pages))
    title = f"{kind}, rows of {size / MB:g} MB" + ("" if small_pages else ", pyarrow's default pages")
    return Case(title, paths, 200, size, buffer_size=10, **options)


def repeated_value(rows, size=250_000):
    def write(folder):
        column = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [random.Random(0).randbytes(size // 2).hex()])
        pq.write_table(pa.table({"text": column}), folder / "a.parquet", store_schema=False, compression="zstd")

    return Case(
        f"a dictionary that expands to {rows * size / MB:,.0f} MB", made(f"dictionary-{rows}", write), rows, size
    )


def wide(columns, rows=2000):
    def write(folder):
        values = np.random.default_rng(0).random((columns, rows))
        pq.write_table(pa.table({f"c{n}": column for n, column in enumerate(values)}), folder / "a.parquet")

    return Case(f"{columns:,} columns", made(f"wide-{columns}", write), rows, 8 * columns, remote=True)


def many_lanes(kind, files, rows):
    paths = harness.shards(kind, rows, count=files)
    return Case(f"{kind}, 64 lanes, {files} files", paths, files * rows, 2700, remote=True, lanes=64, buffer_size=1000)


def one_group(rows):
    paths = harness.shards("parquet", rows, group=10**7, write_batch_size=64)
    return Case(f"a cold start of 8 lanes in one group of {rows * 2700 / MB:,.0f} MB", paths, 8, 2700, True, 8)


def json_array(megabytes):
    def write(folder):
        part = (json.dumps({"text": "x" * 987}) + ",").encode() * 1000
        with zstandard.open(folder / "a.json.zst", "wb") as file:
            for data in (b"[", *[part] * megabytes, b'{"text": ""}]'):
                file.write(data)

    features = datasets.Features(text=datasets.Value("string"))  # or `load_dataset` would parse the file itself
    return Case(f"a zstd JSON array of {megabytes:,} MB", made(f"array-{megabytes}", write), 1, 1000, features=features)


def resident_bytes(pid):
    """Shared pages count in proportion, so that the sum over forked processes is right."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def read(case, files):
    """Runs in the new process. Gives the peak, the most threads, the seconds and the outcome."""
    dataset = load(files, features=case.features)
    dataset = dataset.shuffle(seed=0, buffer_size=case.buffer_size) if case.buffer_size else dataset
    loader = rs.ResumableLoader if case.batch_size else None  # imports torch before the baseline is taken
    pa.default_memory_pool().release_unused()
    baseline, sizes, threads, done = resident_bytes("self"), [], [], threading.Event()

    def watch():
        while not sizes or not done.wait(0.02):
            try:
                workers = [worker.pid for worker in multiprocessing.active_children()]
                sizes.append(sum(map(resident_bytes, ["self", *workers])))
            except (OSError, StopIteration):  # a worker has just ended
                continue
            threads.append(len(list(Path("/proc/self/task").iterdir())) - 1)

    (watcher := threading.Thread(target=watch)).start()
    start, outcome = time.perf_counter(), "read"
    try:
        stream = rs.resumable(dataset, lanes=case.lanes)
        if loader:
            with loader(stream, case.batch_size, 1, collate_fn=list, multiprocessing_context="fork") as batches:
                harness.drain(batches)
        else:
            harness.drain(islice(stream, case.rows))
    except LimitError:
        outcome = "LimitError"
    finally:
        seconds = time.perf_counter() - start
        done.set()
        watcher.join()
    return max(sizes) - baseline, max(threads), seconds, outcome


def measure(case, server):
    files = server.urls(case.paths) if case.remote else case.paths
    server.reset()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peak, threads, seconds, outcome = process.submit(read, case, files).result()
    return {
        "case": case.name + (f", loader with batches of {case.batch_size}" if case.batch_size else ""),
        "peak MB": round(peak / MB),
        "bound MB": round(case.bound / MB),
        "threads": threads,
        "requests": len(server.requests),
        "seconds": seconds,
        "outcome": outcome,
    }


def run(scale=1.0):
    """`scale` shrinks the data, for a quick trial."""

    def scaled(number):
        return max(1, round(number * scale))

    tenfold = {
        "row size, JSON Lines": [huge_rows("jsonl", scaled(size)) for size in (MB // 2, 5 * MB)],
        "row size, Parquet": [huge_rows("parquet", scaled(size)) for size in (MB // 2, 5 * MB)],
        "columns": [wide(scaled(columns)) for columns in (150, 1500)],
        "files": [many_lanes("jsonl", files, scaled(400)) for files in (64, 640)],
    }
    others = [
        huge_rows("jsonl", scaled(5 * MB), batch_size=8),
        huge_rows("parquet", scaled(5 * MB), batch_size=8),
        huge_rows("parquet", scaled(5 * MB), small_pages=False),
        many_lanes("parquet", 64, scaled(4000)),
        repeated_value(scaled(4000)),
        one_group(scaled(370_000)),
        json_array(4000),
    ]
    growth = []
    with FileServer(harness.folder, latency=0.02) as server:
        for name, cases in tenfold.items():
            small, large = (measure(case, server) for case in cases)
            yield from (small, large)
            ratios = {key: large[key] / max(small[key], 0.001) for key in ("seconds", "peak MB")}
            growth.append({"ten times the": name, "time grows by": ratios["seconds"], "peak by": ratios["peak MB"]})
        for case in others:
            yield measure(case, server)
    yield from growth
