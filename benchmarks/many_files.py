"""Whether memory stays flat over 10,000 small files of each format. Each format is read in a new process."""

import ctypes
import gc
import json
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa

import resumable_streams as rs
from tests.support.data import encode, load, make_rows

from . import harness

KINDS = ["jsonl", "json", "txt", "csv", "parquet", "arrow", "tar", "jsonl.gz", "jsonl.zst"]
ROWS = 4


def megabytes():
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def read(kind, count):
    warnings.simplefilter("ignore")
    (place := harness.folder / "data" / f"many-{kind}-{count}").mkdir(parents=True, exist_ok=True)
    data = json.dumps(make_rows(ROWS)).encode() if kind == "json" else encode(make_rows(ROWS), kind)
    for number in range(count):
        (place / f"{number:05d}.{kind}").write_bytes(data)
    stops = (count // 10 * ROWS, count * ROWS - 1)
    early, late = (megabytes() for row, _ in enumerate(rs.resumable(load(place / f"*.{kind}"))) if row in stops)
    return {
        "format": kind,
        "MB after a tenth": early,
        "MB at the end": late,
        "KB a file": (late - early) / count / 9e-4,
    }


def run(scale=1.0):
    for kind in KINDS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield process.submit(read, kind, round(10_000 * scale)).result()
