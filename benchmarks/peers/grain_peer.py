"""Grain: one `ParquetIterDataset` a file, whose `set_state` seeks to the row group. It has no JSON Lines source.

The files are chained here, since given several paths Grain goes through `InterleaveIterDataset`
(`sources/parquet_dataset.py`), which mixes their rows and is several times slower. Numbers are NumPy scalars.
"""

import os
from collections.abc import Callable, Iterator

os.environ["ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY"] = "false"

import grain
import pyarrow.parquet  # noqa: F401  Grain imports it lazily, which would count as reading time.

FORMATS: tuple[str, ...] = ("parquet",)


def prepare(files: list[str], fmt: str, workdir: str) -> object:
    return list(files)


def open_rows(handle, state=None) -> tuple[Iterator[dict], Callable[[], object]]:
    index, position = state or (0, None)
    current = iter(grain.experimental.ParquetIterDataset(handle[index]))
    if position is not None:
        current.set_state(position)

    def rows() -> Iterator[dict]:
        nonlocal index, current
        yield from current
        while index + 1 < len(handle):
            index += 1
            current = iter(grain.experimental.ParquetIterDataset(handle[index]))
            yield from current

    return rows(), lambda: (index, current.get_state())
