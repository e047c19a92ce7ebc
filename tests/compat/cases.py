"""Pipelines whose saved states are fixtures. They use public names only, and never change: add new ones instead."""

import hashlib
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import torch
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from tests.support.data import load

CORPUS = Path(__file__).parents[1] / "fixtures" / "corpus"
MOST_ROWS = 150  # that are compared after a state, since some streams never end


class Case(NamedTuple):
    make: Callable
    stop: int = 13
    before: Callable | None = None
    """The stream that ran first. Its state is loaded with `allow`, and the fixture is saved `later` rows on."""
    allow: tuple[str, ...] = ()
    later: int = 3
    since: str = "4.0"
    """The oldest `datasets` that can build the pipeline, and infers the same features."""


def files(pattern, keep=slice(None)):
    paths = sorted(CORPUS.glob(pattern))
    return load(paths[keep] if isinstance(keep, slice) else [paths[index] for index in keep])


def plain(keep=slice(None)):
    return files("plain/*", keep)


def shuffled(dataset, buffer_size=8):
    return dataset.shuffle(seed=5, buffer_size=buffer_size)


def mixed(weights, strategy="first_exhausted", seed=1):
    sources = [plain(), files("other/*"), files("third/*")][: len(weights)]
    return interleave_datasets(sources, weights, seed=seed, stopping_strategy=strategy)


def noisy(row):
    return {"noise": [random.randrange(1000), int(np.random.randint(1000)), torch.randint(1000, ()).item()]}


def reseeding(row):
    np.random.seed(row["id"])
    return {"noise": int(np.random.randint(1000))}


def numbers(shards):
    for shard in shards:
        for index in range(20):
            yield {"id": 20 * shard + index, "noise": random.randrange(1000)}


def generated():
    return datasets.IterableDataset.from_generator(numbers, gen_kwargs={"shards": [0, 1, 2]})


def tokens(row):
    return {"input_ids": [row["id"]] * (1 + row["id"] % 7)}


def batched(dataset):
    return dataset.map(dict, batched=True, batch_size=5)


def skipping(dataset, lanes=1):
    return rs.resumable(dataset, lanes=lanes, on_bad_row="skip")


def changed(make, old, new, allow, **options):
    return Case(lambda: make(new), before=lambda: make(old), allow=(allow,), **options)


def in_first_file(row):
    return row["id"] < 14


STREAMS = {
    "files added": changed(lambda keep: rs.resumable(plain(keep), lanes=2), [1, 2], [0, 1, 2, 3], "files"),
    "files added, later generation": changed(
        lambda keep: rs.resumable(plain(keep)), [1], [0, 1, 3], "files", stop=5, later=9
    ),
    "files removed": changed(lambda keep: rs.resumable(plain(keep), lanes=3), [0, 1, 2, 3], [0, 3, 4], "files"),
    "files changed under a shuffle": changed(
        lambda keep: rs.resumable(batched(shuffled(plain(keep))), lanes=2), [0, 1, 2, 3], [0, 2, 3, 4], "files"
    ),
    "files changed, saved at once": changed(
        lambda keep: rs.resumable(batched(shuffled(plain(keep))), lanes=2), [0, 1, 2, 3], [1, 2, 3, 4], "files", later=0
    ),
    "source added to a mix": changed(
        lambda weights: rs.resumable(mixed(weights), lanes=2), [0.5, 0.5], [0.4, 0.4, 0.2], "files"
    ),
    "source added to a concatenation": changed(
        lambda names: rs.resumable(concatenate_datasets([files(name) for name in names])),
        ["third/*", "other/*"],
        ["long/*", "third/*", "other/*"],
        "files",
    ),
    "weights": changed(lambda weights: rs.resumable(mixed(weights), lanes=2), [0.8, 0.2], [0.3, 0.7], "weights"),
    "weights under a shuffle": changed(
        lambda weights: rs.resumable(batched(shuffled(mixed(weights), 10))), [0.8, 0.2], [0.3, 0.7], "weights"
    ),
    "weights, saved at once": changed(
        lambda weights: rs.resumable(batched(shuffled(mixed(weights), 10))), [0.8, 0.2], [0.3, 0.7], "weights", later=0
    ),
    "take after a shuffle": Case(lambda: rs.resumable(shuffled(plain()).take(31), lanes=3)),
    "take and skip": Case(lambda: rs.resumable(shuffled(plain().skip(6).take(40)), lanes=2)),
    "parquet page": Case(lambda: rs.resumable(files("pages/*")), stop=250),
    "zstd frame": Case(lambda: rs.resumable(files("zstd/*"))),
    "zstd frames": Case(lambda: rs.resumable(shuffled(files("zstd/*")), lanes=2), stop=45),
    "generator": Case(lambda: rs.resumable(shuffled(generated()), lanes=2), stop=37),
    "generator in laps": Case(lambda: rs.resumable(generated().repeat(2)), stop=50),
    "zip archive": Case(lambda: rs.resumable(files("archive/*")), stop=17),
    "json array": Case(lambda: rs.resumable(files("array/*"))),
    "columns side by side": Case(
        lambda: rs.resumable(
            concatenate_datasets([plain().select_columns("id"), plain().select_columns("text")], axis=1), lanes=2
        )
    ),
    "batch": Case(lambda: rs.resumable(shuffled(plain()).batch(4), lanes=2), stop=5, since="5.0"),
    "batch by column": Case(
        lambda: rs.resumable(plain().map(lambda row: {"g": row["id"] // 4}).batch(by_column="g")), stop=5, since="5.0"
    ),
    "column changes": Case(lambda: rs.resumable(shuffled(plain().rename_column("id", "n").remove_columns("text")))),
    "pack": Case(lambda: rs.resumable(shuffled(plain()).map(tokens), lanes=2).pack(6, eos_token_id=0, labels=True)),
    "skipped json rows": Case(lambda: skipping(shuffled(files("dirty/*.jsonl")), 2), stop=20, since="5.0"),
    "skipped json rows, one column": Case(
        lambda: skipping(files("dirty/*.jsonl").select_columns("id")), stop=20, since="5.0"
    ),
    "skipped csv rows": Case(lambda: skipping(shuffled(files("dirty/*.csv")))),
    "skipped parquet files": Case(lambda: skipping(shuffled(files("dirty/*.parquet")))),
    "skipped tar ends": Case(lambda: skipping(shuffled(files("dirty/*.tar").select_columns(["id", "text"]))), stop=5),
    "shards of one name": Case(lambda: rs.resumable(files("days/*/*").shuffle(seed=5, buffer_size=2), lanes=4), stop=6),
    "indices before a shuffle": Case(
        lambda: rs.resumable(shuffled(plain().map(lambda row, index: {"i": index}, with_indices=True)), lanes=2)
    ),
    "empty lanes in an endless repeat": Case(
        lambda: rs.resumable(shuffled(plain().filter(in_first_file)).repeat(None), lanes=4)
    ),
    "laps of a mix": Case(lambda: rs.resumable(mixed([0.2, 0.3, 0.5], "all_exhausted"), lanes=3), stop=40),
    "endless mix": Case(
        lambda: rs.resumable(
            interleave_datasets([plain().repeat(None), files("third/*").repeat(None)], [0.5, 0.5], seed=2), lanes=16
        ),
        stop=40,
    ),
    "shuffled concatenation": Case(
        lambda: rs.resumable(shuffled(concatenate_datasets([plain(), files("long/*")]), 4), lanes=2)
    ),
    "random maps on two branches": Case(
        lambda: rs.resumable(interleave_datasets([plain().map(noisy), files("other/*").map(noisy)]), lanes=2)
    ),
    "a map that seeds numpy": Case(lambda: rs.resumable(plain().map(reseeding))),
    "fewer files than lanes": Case(lambda: rs.resumable(shuffled(files("csv/*")), lanes=5)),
    "a shared file in a mix": Case(
        lambda: rs.resumable(interleave_datasets([files("gzip/*"), files("csv/*")], [0.5, 0.5], seed=3), lanes=3)
    ),
    "one file, rank 0": Case(lambda: rs.resumable(split_dataset_by_node(files("gzip/*"), 0, 2)), stop=4),
    "one file, rank 1": Case(lambda: rs.resumable(split_dataset_by_node(files("gzip/*"), 1, 2)), stop=4),
    "map-style": Case(lambda: rs.resumable([{"id": i} for i in range(60)], lanes=3).shuffle(seed=1).map(noisy)),
}


def for_loaders():
    return batched(shuffled(plain())).map(noisy)


def our_loader(workers=0):
    return rs.ResumableLoader(rs.resumable(for_loaders(), lanes=4), batch_size=3, num_workers=workers, collate_fn=list)


def torchdata_loader():
    return StatefulDataLoader(rs.resumable(for_loaders()), batch_size=3, num_workers=2, collate_fn=list)


def outline(value):
    """`value` as JSON, with a hash in place of each long string."""
    if isinstance(value, dict):
        return {name: outline(item) for name, item in value.items()}
    if isinstance(value, (list, np.ndarray)):
        return [outline(item) for item in (value if isinstance(value, list) else value.tolist())]
    if isinstance(value, str) and len(value) > 8:
        return hashlib.sha256(value.encode()).hexdigest()[:8]
    return value
