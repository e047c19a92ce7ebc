"""Zephon: `build_index`, then a fetch-only `Pipeline` on the inline runner without prefetch, faster than threads.

A resume replays the current chunk, so chunks are small, and one fetch each. They are larger for JSON Lines, where each
fetch scans from the top of the file (`formats/json/reader.py`). "redistribute" is the policy that gives every row once.
On first reading a gzip file, Zephon leaves a decompressed `.raw` copy beside it and reads that from then on.
"""

import os
from collections.abc import Callable, Iterator

import pyarrow.parquet  # noqa: F401  Zephon imports it lazily, which would count as reading time.
from zephon import Pipeline
from zephon.build_index import build_index
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

FORMATS: tuple[str, ...] = ("jsonl", "jsonl.gz", "parquet")


def prepare(files: list[str], fmt: str, workdir: str) -> object:
    directory = os.path.dirname(os.path.abspath(files[0]))
    build_index(fmt.removesuffix(".gz"), directory, progress=False)
    return directory, fmt


def open_rows(handle, state=None) -> tuple[Iterator[dict], Callable[[], object]]:
    directory, fmt = handle
    dataset = Dataset.from_path("data", directory)
    chunk_size = 1000 if fmt == "parquet" else min(max(dataset.max_count() // 8, 1000), 16384)
    source = StaticMixtureWorkSource(
        [dataset], {"data": 1.0}, chunk_size=chunk_size, shuffle_shards=False, exhausted_policy="redistribute"
    )
    pipeline = (
        Pipeline(source)
        .fetch(max_batch=chunk_size)
        .options(runner="inline", prefetch_batches=0, default_stage_prefetch=0, auto_validation="off")
    )
    if state is not None:
        pipeline.restore(state)
    return (record.payload for record in pipeline), pipeline.checkpoint
