"""What a stage or a reader costs in CPU time, beside the plainest code that reads the same."""

import json
import time
from functools import partial

import datasets
import numpy as np
import orjson
from datasets import interleave_datasets

import resumable_streams as rs
from tests.support.data import load

from . import harness
from .field import CASES, bare
from .harness import drain, shards, side_by_side


def compared(case, ours, baseline, name):
    times = side_by_side({"ours": ours, "baseline": baseline}, runs=7, clock=time.process_time)
    return {"case": case, "beside": name, "share of its speed": f"{times['baseline'] / times['ours']:.0%}"}


def mixes():
    for name, rows, length in (("2.7 KB rows", 10_000, 2700), ("100 B rows", 100_000, 20)):
        parts = [load([path]) for path in shards("jsonl", rows, length, count=3)]
        streams = list(map(rs.resumable, parts))
        mixed = {
            "interleave_datasets": rs.resumable(
                interleave_datasets(parts, [0.5, 0.3, 0.2], 0, stopping_strategy="all_exhausted_without_replacement")
            ),
            "rs.mix": rs.mix(dict(zip("abc", parts)), {"a": 0.5, "b": 0.3, "c": 0.2}, max_epochs=1),
        }
        for kind, stream in mixed.items():
            yield compared(
                f"{kind}, {name}", partial(drain, stream), lambda each=streams: drain(map(drain, each)), "its sources"
            )


class TokenFile:
    def __init__(self, path, length):
        self.tokens, self.length = np.memmap(path, np.uint16, "r"), length

    def __len__(self):
        return len(self.tokens) // self.length

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index * self.length : (index + 1) * self.length].astype(np.int64)}


def map_style_data():
    path = harness.folder / "tokens.bin"
    if not path.exists():
        np.zeros(100_000 * 512, np.uint16).tofile(path)
    return {
        "a class over a token file": TokenFile(path, 512),
        "a memory-mapped array": np.memmap(path, np.uint16, "r").reshape(-1, 512),
        "a `Dataset`": datasets.Dataset.from_dict({"text": ["some text"] * 30_000}),
    }


def map_style():
    for name, data in map_style_data().items():
        order = np.random.default_rng(0).permutation(len(data)).tolist()
        direct = lambda data=data, order=order: drain(map(data.__getitem__, order))  # noqa: E731
        yield compared(f"{name}, shuffled", partial(drain, rs.resumable(data).shuffle(0)), direct, "indexing")


def wide_file():
    (path,), wide = shards("jsonl", 30_000, 1000), harness.folder / "wide.jsonl"
    with open(path) as rows, open(wide, "w") as file:
        for row in map(json.loads, rows):
            print(json.dumps(row | {f"key{n}": [n / 7, f"value {n}", n][n % 3] for n in range(26)}), file=file)
    return wide


def readers():
    for name, (kind, count, length, group) in CASES.items():
        (path,) = shards(kind, count, length, group=group)
        yield compared(name, partial(drain, rs.resumable(load(path))), partial(bare, path), "a bare loop")
    wide = wide_file()

    def by_orjson():
        with open(wide, "rb") as file:
            for line in file:
                orjson.loads(line)["text"]

    yield compared(
        "one of 30 keys", partial(drain, rs.resumable(load(wide)).select_columns("text")), by_orjson, "orjson"
    )


def run():
    yield from mixes()
    yield from map_style()
    yield from readers()
