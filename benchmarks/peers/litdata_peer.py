"""LitData: `index_parquet_dataset`, then `StreamingDataset` with `ParquetLoader`, as in its README.

The default `low_memory=True` reads by row group, so a resume decodes one group and not a whole file. The dataset is
iterated directly, without a data loader's overhead. JSON Lines rows would need converting with `optimize`.
"""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

import litdata
import pyarrow.parquet  # noqa: F401  LitData imports it lazily, which would count as reading time.
from litdata.streaming.item_loader import ParquetLoader

FORMATS: tuple[str, ...] = ("parquet",)


def prepare(files: list[str], fmt: str, workdir: str) -> object:
    directory = os.path.dirname(os.path.abspath(files[0]))
    litdata.index_parquet_dataset(directory)
    # LitData indexes the files in no set order, and reads them in the order of the index.
    path = Path(directory, "index.json")
    index = json.loads(path.read_text())
    index["chunks"].sort(key=lambda chunk: chunk["filename"])
    path.write_text(json.dumps(index))
    return directory


def open_rows(handle, state=None) -> tuple[Iterator[dict], Callable[[], object]]:
    dataset = litdata.StreamingDataset(handle, item_loader=ParquetLoader(low_memory=True), shuffle=False)
    count = 0
    if state is not None:
        dataset.load_state_dict(dict(state))
        count = state["num_samples_yielded"]

    def rows() -> Iterator[dict]:
        nonlocal count
        for row in dataset:
            count += 1
            yield row

    def get_state() -> object:
        # LitData moves to the next epoch once exhausted; the count is a position in the first.
        return {**dataset.state_dict(count, num_workers=0, batch_size=1), "current_epoch": 1}

    return rows(), get_state
