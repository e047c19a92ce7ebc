"""A resume at 90% of one zstd frame, over HTTP with 10 ms latency and 100 MB/s, and what checkpoints cost a reader."""

import json
import os
from functools import partial
from unittest.mock import patch

import zstandard

import resumable_streams as rs
from tests.support.data import encode, load

from . import harness
from .harness import drain, first_row_of_datasets, first_row_of_ours, rows_of_length, serving, side_by_side, states_at
from .resume import measure

ROWS = 70_000  # about 40 MB


def one_frame(rows):
    """A file at level 3. It is written in parts, since the larger one has 2 GB of text."""
    path = harness.folder / "data" / f"one-frame-{rows}.jsonl.zst"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        with zstandard.ZstdCompressor(write_checksum=True).stream_writer(unfinished.open("wb")) as writer:
            for start in range(0, rows, 10_000):
                writer.write(encode(rows_of_length(min(10_000, rows - start), 2700, start), "jsonl"))
        unfinished.rename(path)
    return str(path)


def without_checkpoints(stream):
    with patch("resumable_streams.storage.compression.zstd.decoder.SMALL_FILE", float("inf")):
        drain(stream)


def resumes(server, rows):
    paths, stop = [one_frame(rows)], rows * 9 // 10
    local, remote = load(paths), load(server.urls(paths))
    (ours,), (theirs,) = states_at(rs.resumable(local), [stop]), states_at(local, [stop])
    seconds, megabytes, row = measure(server, partial(first_row_of_ours, remote, ours), 5)
    slow, fetched, (expected, _) = measure(server, partial(first_row_of_datasets, remote, theirs), 3)
    assert row["id"] == expected["id"] == stop
    return {
        "frame MB": os.path.getsize(paths[0]) / 1e6,
        "ours ms": seconds * 1e3,
        "ours MB": megabytes,
        "state MB": len(json.dumps(ours)) / 1e6,
        "`datasets` ms": slow * 1e3,
        "`datasets` MB": fetched,
        "times as fast": slow / seconds,
    }


def run():
    with serving() as server:
        for rows in (ROWS, 10 * ROWS):
            yield resumes(server, rows)
    dataset = load(paths := [one_frame(ROWS)])
    times = side_by_side(
        {"with": lambda: drain(rs.resumable(dataset)), "without": lambda: without_checkpoints(rs.resumable(dataset))}, 9
    )
    yield {
        "local frame MB": os.path.getsize(paths[0]) / 1e6,
        "read with checkpoints ms": times["with"] * 1e3,
        "without ms": times["without"] * 1e3,
        "cost": f"{times['with'] / times['without'] - 1:.1%}",
    }
