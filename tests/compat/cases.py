"""Pipelines whose saved states are fixtures. They use public names only, and never change: add new ones instead."""

import hashlib
import random
from collections.abc import Callable
from functools import cache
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


@cache
def loaded(*paths):
    """`load_dataset` takes longer than most cases."""
    return load(list(paths))


def files(pattern, keep=slice(None)):
    paths = sorted(CORPUS.glob(pattern))
    return loaded(*(paths[keep] if isinstance(keep, slice) else [paths[index] for index in keep]))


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


def by_words(texts):
    """A token for each word, and the row's id for the word that is its id."""
    return [[int(word) if word.isdigit() else len(word) for word in text.split()] for text in texts]


def tokenized(pattern, **options):
    return rs.resumable(files(pattern), **options).shuffle(seed=5, buffer_size=8).tokenize(by_words)


def named_mix(weights, by="rows", **options):
    patterns = {"plain": "plain/*", "other": "other/*", "third": "third/*"}
    names = weights.names if isinstance(weights, rs.Schedule) else weights
    return rs.mix({name: tokenized(patterns[name]) for name in names}, weights, by=by, **options)


def schedule(scale, ramp=False):
    first, last = {"plain": 3, "other": 1}, {"plain": 1, "other": 1, "third": 2}
    return rs.Schedule({0: first, scale: {"plain": 1, "other": 3}, 3 * scale: last}, ramp=ramp)


MASKS = {"labels": -100, "weight": 0.0}


def with_masks(row):
    ids = row["input_ids"].tolist()
    return {"labels": [-100, *ids[1:]], "weight": [row["id"] % 4 / 4] * len(ids)}


def best_fit(stream, length=16, **options):
    return stream.pack(length, strategy="best_fit", window=4, eos_token_id=0, **options)


def is_kept(row):
    return row["id"] % 3 > 0


def twice(batch):
    return {name: [value for value in values for _ in range(2)] for name, values in batch.items()}


class Counter:
    """An iterable whose state has a value of each kind that a state can hold. Its rows show what came back."""

    def __init__(self, ids):
        self.ids, self.next, self.epoch = ids, 0, 0
        self.kinds = {1: (0.5, None), "set": {2}, "bytes": b"\xff", "numpy": [np.arange(2), np.int8(3)]}
        self.kinds["tensor"] = torch.ones(2)

    def __iter__(self):
        while self.next < len(self.ids):
            self.next += 1
            kinds = [type(value).__name__ for value in (*self.kinds, *self.kinds.values(), *self.kinds["numpy"])]
            yield {"id": self.ids[self.next - 1], "noise": random.randrange(1000), "of": f"{self.epoch} {kinds}"}

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"next": self.next, "kinds": self.kinds}

    def load_state_dict(self, state):
        self.next, self.kinds = state["next"], state["kinds"]


class ShardedCounter(Counter):
    num_shards = 4

    def shard(self, num_shards, index):
        return Counter(self.ids[index::num_shards])


def sharded(lanes):
    return rs.resumable(ShardedCounter(range(60)), lanes=lanes).shuffle(seed=5, buffer_size=4)


def in_lanes(lanes, keep=slice(None)):
    return rs.resumable(batched(shuffled(plain(keep))), lanes=lanes)


def items(lanes):
    return rs.resumable([{"id": i} for i in range(60)], lanes=lanes).shuffle(seed=1)


def two_sources(**options):
    return named_mix({"plain": 1, "third": 1}, max_epochs=2, **options)


def three_sources(**options):
    return named_mix({"plain": 1, "other": 2, "third": 1}, max_epochs=2, **options)


# Since format version 2.
STREAMS |= {
    "tokenize": Case(lambda: tokenized("plain/*", lanes=2)),
    "mix by rows": Case(lambda: named_mix(schedule(20), max_epochs={"third": 2}, lanes=2), stop=25),
    "mix by tokens on a ramp": Case(lambda: named_mix(schedule(150, ramp=True), "tokens", lanes=3), stop=30),
    "mix after a source has left": Case(lambda: two_sources(by="tokens", lanes=2), stop=70),
    "best fit": Case(lambda: best_fit(tokenized("plain/*", lanes=2), 8, labels=True, position_ids=True)),
    "best fit of a mix, with columns": Case(
        lambda: best_fit(three_sources(by="tokens", lanes=2).map(with_masks), columns=MASKS, segment_ids=True)
    ),
    "pack with columns": Case(
        lambda: tokenized("plain/*").map(with_masks).pack(9, columns=MASKS, overflow="truncate", pad_token_id=1)
    ),
    "more lanes": changed(in_lanes, 2, 5, "lanes"),
    "fewer lanes, inside a packed document": changed(
        lambda lanes: tokenized("plain/*", lanes=lanes).pack(7), 4, 1, "lanes"
    ),
    "more lanes on a shared file": changed(lambda lanes: rs.resumable(files("gzip/*"), lanes=lanes), 1, 3, "lanes"),
    "more lanes on map-style data": changed(items, 2, 3, "lanes"),
    "more lanes under a take": changed(
        lambda lanes: rs.resumable(shuffled(plain()).take(40), lanes=lanes), 2, 3, "lanes"
    ),
    "filter added": changed(
        lambda edit: rs.resumable(edit(shuffled(plain())), lanes=2), batched, lambda ds: ds.filter(is_kept), "pipeline"
    ),
    "longer rows of best fit": changed(
        lambda length: best_fit(three_sources(by="tokens", lanes=2), length), 16, 24, "pipeline"
    ),
    "source left a named mix": changed(lambda make: make(lanes=2), three_sources, two_sources, "files"),
    "weights of a named mix": changed(
        lambda weights: named_mix(weights, "tokens", lanes=2),
        {"plain": 1, "third": 3},
        {"plain": 3, "third": 1},
        "weights",
        stop=30,
    ),
    "own iterable": Case(lambda: rs.resumable(Counter(range(40)))),
    "own iterable in shards": Case(lambda: sharded(2)),
    "more lanes on an own iterable": changed(sharded, 2, 3, "lanes"),
    "more lanes after skipped rows": changed(
        lambda lanes: skipping(shuffled(files("dirty/*.csv")), lanes), 1, 2, "lanes", stop=25
    ),
    "gzip window": Case(lambda: rs.resumable(files("windows/*.gz")), stop=700),
    "zstd checkpoint": Case(lambda: rs.resumable(files("windows/*.zst")), stop=700),
}


def without_some(stream):
    origins = [row["origin"] for row in rs.resumable(plain(), origin_column="origin") if row["id"] % 4 == 0]
    return stream.exclude(origins)


# Since format version 3.
STREAMS |= {
    "slices": Case(lambda: rs.resumable(plain(), lanes=2).shuffle(3, None, 8, slice_bytes=150)),
    "the rest of a split": Case(lambda: rs.resumable(plain(), lanes=2).split(8, seed=1)[0].shuffle(3, None, 8)),
    "a hold-out": Case(lambda: rs.resumable(plain(), lanes=2).split(20, seed=1)[1], stop=5),
    "a part of a lap": Case(lambda: named_mix({"plain": 1, "third": 1}, max_epochs=1.5, lanes=2), stop=75),
    "exclusions under best fit": Case(lambda: without_some(best_fit(tokenized("plain/*", lanes=2), 8)), stop=5),
    "many sources": Case(
        lambda: rs.mix({f"s{n}": items(None) for n in range(20)}, {f"s{n}": 1 + n for n in range(20)}, lanes=2)
    ),
}
WITH_WINDOWS = ("gzip window", "zstd checkpoint")


class Change(NamedTuple):
    """A state that is loaded into another stream, which depends on what its ledger says."""

    saved: Case
    make: Callable
    allow: tuple[str, ...]


CHANGES = {
    "lanes": Change(Case(lambda: in_lanes(2), stop=23), lambda: in_lanes(3), ("lanes",)),
    "files": Change(Case(lambda: in_lanes(2, [0, 1, 2]), stop=23), lambda: in_lanes(2, [0, 2, 3]), ("files",)),
    "a filter removed": Change(
        Case(lambda: rs.resumable(shuffled(plain()).filter(is_kept), lanes=2)), lambda: in_lanes(2), ("pipeline",)
    ),
    "a partly used batch": Change(
        Case(lambda: rs.resumable(shuffled(files("other/*")).map(twice, batched=True, batch_size=5))),
        lambda: rs.resumable(files("other/*")),
        ("pipeline",),
    ),
    "best fit removed from a mix": Change(
        Case(lambda: best_fit(three_sources(by="tokens", lanes=2), 12), stop=45),
        lambda: three_sources(by="tokens", lanes=3),
        ("pipeline", "lanes"),
    ),
    "a second change": Change(STREAMS["more lanes"], lambda: rs.resumable(plain()), ("pipeline", "lanes")),
    "a source returns": Change(STREAMS["source left a named mix"], lambda: three_sources(lanes=2), ("files",)),
    "map-style data": Change(Case(lambda: items(2)), lambda: items(3), ("lanes",)),
    "an own iterable": Change(STREAMS["own iterable in shards"], lambda: sharded(1), ("lanes",)),
}


def loader_with_windows(workers=0):
    stream = rs.resumable(files("windows/*").select_columns("id"), lanes=2)
    return rs.ResumableLoader(stream, batch_size=20, num_workers=workers, collate_fn=list)


def for_loaders():
    return batched(shuffled(plain())).map(noisy)


def our_loader(workers=0):
    return rs.ResumableLoader(rs.resumable(for_loaders(), lanes=4), batch_size=3, num_workers=workers, collate_fn=list)


def steered_loader(workers=0):
    stream = best_fit(three_sources(by="tokens", lanes=4), 8)
    return rs.ResumableLoader(stream, batch_size=2, num_workers=workers, collate_fn=list)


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
