"""What a shuffle by slices costs beside one of whole files, over HTTP with 20 ms latency and on a disk."""

import os
from functools import partial
from itertools import islice
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

import resumable_streams as rs
from resumable_streams.sources.files import slicing
from tests.support.data import load

from . import harness
from .harness import drain, rows_of_length, serving, side_by_side, states_at
from .order import sorted_corpus

ORDERS = {"slices": None, "whole files": 0}


def with_finewebs_footers():
    """Groups of 1,000 rows and footers of 3 MB. That is a quarter of each slice whose file is not known any more."""
    folder = harness.folder / "data" / "large-footers"
    paths = [folder / f"{number:02d}.parquet" for number in range(16)]
    for number, path in enumerate(paths):
        if not path.exists():
            folder.mkdir(exist_ok=True)
            table = pa.Table.from_pylist(rows_of_length(40_000, 3000, 40_000 * number))
            with pq.ParquetWriter(path, table.schema) as writer:
                writer.write_table(table, row_group_size=1000)
                writer.add_key_value_metadata({"padding": "x" * 3_000_000})
    return paths


def first_batch(make, state):
    (stream := make()).load_state_dict(state)
    return list(islice(stream, 8))


def compared(server, name, paths, buffer_size):
    dataset = load(server.urls(paths) if server else paths)

    def make(slice_bytes):
        return rs.resumable(dataset).shuffle(0, buffer_size=buffer_size, slice_bytes=slice_bytes)

    epochs = side_by_side({order: lambda size=size: drain(make(size)) for order, size in ORDERS.items()}, runs=3)
    resumes = dict.fromkeys(ORDERS, 0.0)
    for states in zip(*(states_at(make(size), [50_500, 75_500, 100_500]) for size in ORDERS.values())):
        calls = {
            order: partial(first_batch, partial(make, ORDERS[order]), state) for order, state in zip(ORDERS, states)
        }
        resumes = {order: resumes[order] + seconds / 3 for order, seconds in side_by_side(calls, runs=3).items()}
    size, fetched = sum(map(os.path.getsize, paths)), ""
    if server:
        server.settle(), server.reset(), drain(make(None))
        fetched = f"{server.settle() / size:.2f}x"
    return {
        "files": f"{name}, {'HTTP' if server else 'disk'}",
        "buffer": buffer_size,
        "fetched": fetched,
        "MB/s": size / 1e6 / epochs["slices"],
        "of whole files' speed": f"{epochs['whole files'] / epochs['slices']:.0%}",
        "resume ms": resumes["slices"] * 1e3,
        "of whole files' time": f"{resumes['slices'] / resumes['whole files']:.2f}x",
    }


def run():
    with serving(latency=0.02) as server:
        for kind in ("jsonl", "parquet"):
            for place in (server, None):
                yield from (compared(place, kind, sorted_corpus(kind)[0], size) for size in (10_000, 1000))
        yield compared(server, "FineWeb's footers", with_finewebs_footers(), 10_000)
        with patch("resumable_streams.storage.known.MOST_BYTES", 0), patch(f"{slicing.__name__}.MOST_BYTES", 0):
            yield compared(server, "the same, too many to keep", with_finewebs_footers(), 10_000)
