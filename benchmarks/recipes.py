"""Token shares of a mix, best-fit packing beside TRL's and Grain's packers, and `estimate()` at full size."""

import logging

import datasets
import numpy as np

import resumable_streams as rs
from tests.support.data import load
from tests.support.shares import along_a_ramp, around_a_step
from tests.support.tokens import lengths_around

from .harness import serving, shards, side_by_side

FORMATS = ["jsonl", "txt", "csv", "parquet", "arrow", "feather.arrow", "tar", "jsonl.gz", "jsonl.zst", "jsonl.bz2"]


def token_shares():
    for lanes in (1, 16, 256):
        step, ramp = (100 * measure(lanes, 10_000_000) for measure in (around_a_step, along_a_ramp))
        yield {"lanes": lanes, "worst miss around a step, points": step, "along a ramp": ramp}


def packers(documents, length):
    """Each gives its number of rows. Documents are cut to a row's length beforehand, which all three can take."""
    import grain
    from trl import pack_dataset

    table = datasets.Dataset.from_dict({"input_ids": [row["input_ids"] for row in documents]})

    def by_grain(kind):
        rows = grain.MapDataset.source(documents).to_iter_dataset(grain.ReadOptions(0, 0))
        return sum(1 for _ in kind(rows, length_struct={"input_ids": length}, num_packing_bins=128))

    def by_trl():
        return sum(1 for _ in pack_dataset(table.to_iterable_dataset(), length, "bfd").with_format("numpy"))

    def ours():
        stream = rs.resumable(Batches(documents)).map(
            lambda batch: batch["rows"][0], batched=True, batch_size=1, remove_columns="rows"
        )
        return sum(1 for _ in stream.pack(length, strategy="best_fit", position_ids=True, segment_ids=True))

    return {
        "ours": ours,
        "TRL, best fit decreasing": by_trl,
        "Grain, best fit": lambda: by_grain(grain.experimental.BestFitPackIterDataset),
        "Grain, first fit": lambda: by_grain(grain.experimental.FirstFitPackIterDataset),
    }


class Batches:
    """The documents, 500 at a time, so that the time is the packer's and not the source's."""

    def __init__(self, documents):
        self._tokens = [row["input_ids"] for row in documents]

    def __len__(self):
        return -(-len(self._tokens) // 500)

    def __getitem__(self, index):
        return {"rows": {"input_ids": self._tokens[500 * index : 500 * (index + 1)]}}


def packing():
    for mean, length in ((100, 512), (600, 2048), (600, 8192)):
        lengths = np.minimum(lengths_around(mean, 10_000_000 // mean, sigma=1.0), length)
        calls = packers([{"input_ids": np.arange(size)} for size in lengths], length)
        times = side_by_side(calls, 3)
        for name, call in calls.items():
            yield {
                "mean, length": f"{mean:,} in {length:,}",
                "packer": name,
                "padding": f"{1 - lengths.sum() / (call() * length):.2%}",
                "M tokens/s": lengths.sum() / times[name] / 1e6,
                "ours is": f"{times[name] / times['ours']:.2f}x",
            }


def by_words(texts):
    return [range(text.count(" ")) for text in texts]


def estimates():
    with serving(latency=0) as server:
        for kind in FORMATS:
            rows = 4000 if kind.endswith("bz2") else 10_000
            paths = shards(kind, rows, count=24 if "jsonl." in kind else 8)
            stream = rs.resumable(load(server.urls(paths), **({"builder": "text"} if kind == "txt" else {}))).tokenize(
                by_words
            )
            server.settle(), server.reset()
            found, fetched = stream.estimate(), server.settle()
            lengths = [len(row["input_ids"]) for row in rs.resumable(load(paths)).tokenize(by_words)]
            yield {
                "format": kind,
                "MB": stream.progress().total / 1e6,
                "MB read": fetched / 1e6,
                "rows off by": f"{found.rows / len(lengths) - 1:+.1%}",
                "stated error": f"{found.rows_error / found.rows:.1%}",
                "tokens off by": f"{found.tokens / sum(lengths) - 1:+.1%}",
                "their stated error": f"{found.tokens_error / found.tokens:.1%}",
            }


def run():
    logging.getLogger("resumable_streams").setLevel(logging.ERROR)
    yield from packing()
    yield from token_shares()
    yield from estimates()
