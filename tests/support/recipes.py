"""Random recipes, random changes to them, and an account of which source rows their outputs have used up."""

import logging
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import datasets
from datasets import concatenate_datasets, interleave_datasets

import resumable_streams as rs
from tests.support.data import load, write_shards
from tests.support.tokens import by_words

EVERYTHING = {"pipeline", "lanes", "files", "weights"}
KINDS = ["jsonl", "jsonl", "parquet", "parquet", "csv", "arrow", "feather.arrow", "jsonl.gz", "jsonl.zst", "generator"]
FEATURES = datasets.Features(id=datasets.Value("int64"))
PADDING = -1
_PARTS = 64  # a token or an output is a source row's id, which of its parts it is, and how many there are


def part_of(row, index, parts):
    return (row * _PARTS + index) * _PARTS + parts


def row_of(token):
    return int(token) // _PARTS**2


def generate(shards):
    for shard in shards:
        yield from ({"id": row} for row in shard)


class Corpus:
    """Three sources of five shards each."""

    def __init__(self, folder, rng, kinds=KINDS):
        self.rows, self.shards = [], []
        for source in range(3):
            kind, sizes = rng.choice(kinds), [rng.choice([1, 7, 20, 45]) + source for _ in range(5)]
            starts = [1000 * source + sum(sizes[:file]) for file in range(5)]
            self.rows.append([range(start, start + size) for start, size in zip(starts, sizes)])
            if kind == "generator":
                self.shards.append(self.rows[-1])
            else:
                self.shards.append(
                    write_shards(folder / str(source), kind, sizes, starts[0], group=rng.choice([4, 50]))
                )
        self.load = cache(self._load)

    def _load(self, source, files):
        shards = [self.shards[source][file] for file in files]
        if isinstance(shards[0], range):
            return datasets.IterableDataset.from_generator(generate, FEATURES, gen_kwargs={"shards": shards})
        return load(shards).select_columns("id")


@dataclass(frozen=True)
class Recipe:
    files: tuple  # for each source, its files; none if it is not in use
    weights: tuple | None = None  # None concatenates
    laps: int = 1
    laps_around_all: bool = False
    shuffle: tuple | None = None  # seed, buffer size, open files
    shuffles_each: bool = False
    moduli: tuple = ()  # a filter drops the multiples of each
    filters_first: bool = False
    batch_size: int = 0  # of a map that keeps its rows
    outputs: str = ""  # "pack", "best_fit" or "resize" give a source row several
    size: int = 6
    shuffles_outputs: bool = False
    lanes: int = 1
    mixes_by: str = ""  # "rows" or "tokens" use rs.mix, in which the weights then move to equal ones
    tokenizes: bool = False

    def stream(self, corpus, **options):
        parts = [self._prepared(corpus.load(source, files)) for source, files in enumerate(self.files) if files]
        weights = [weight for weight, files in zip(self.weights or (), self.files) if files]
        if self.mixes_by:
            stream = self._mixed(corpus, options)
        else:
            stream = rs.resumable(_joined(parts, weights), lanes=self.lanes, **options)
            stream = stream.repeat(self.laps) if self.laps_around_all and self.laps > 1 else stream
        stream = self._shuffled(stream) if not self.shuffles_each else stream
        return self._finished(stream if self.filters_first else self._filtered(stream))

    def _mixed(self, corpus, options):
        once, sources = replace(self, laps=1), {}
        for source, files in enumerate(self.files):
            if files:
                stream = rs.resumable(once._prepared(corpus.load(source, files)), **options)
                sources[str(source)] = stream.map(lambda row: {"weighed": [0] * (row["id"] % 4 + 1)})
        weights = {name: (self.weights or (1, 1, 1))[int(name)] for name in sources}
        schedule = rs.Schedule({0: weights, 150: dict.fromkeys(sources, 1)}, ramp=self.laps_around_all)
        stream = rs.mix(sources, schedule, by=self.mixes_by, column="weighed", max_epochs=self.laps, lanes=self.lanes)
        return stream.remove_columns("weighed")

    def _prepared(self, dataset):
        dataset = self._filtered(dataset) if self.filters_first else dataset
        dataset = self._shuffled(dataset) if self.shuffles_each else dataset
        return dataset.repeat(self.laps) if self.laps > 1 and not self.laps_around_all else dataset

    def _shuffled(self, dataset):
        if not self.shuffle:
            return dataset
        seed, size, files = self.shuffle
        return dataset.shuffle(seed=seed, buffer_size=size, max_buffer_input_shards=files)

    def _filtered(self, dataset):
        # Every filter has the same name, so only its results show that it has changed.
        return dataset.filter(lambda row: all(row["id"] % each for each in self.moduli)) if self.moduli else dataset

    def _finished(self, stream):
        if self.batch_size:
            stream = stream.map(lambda batch: {"id": list(batch["id"])}, batched=True, batch_size=self.batch_size)
        if self.outputs == "resize":
            stream = stream.map(_resized, batched=True, batch_size=self.size, remove_columns="id")
        else:
            parts = (lambda row: 6 * (1 + row % 2)) if self.outputs else (lambda row: 1)
            if self.tokenizes:
                stream = stream.map(lambda row: {"text": " ".join(map(str, _tokens(row["id"], parts(row["id"]))))})
                stream = stream.tokenize(by_words)
            else:
                stream = stream.map(lambda row: {"input_ids": _tokens(row["id"], parts(row["id"]))})
            if self.outputs == "best_fit":
                stream = stream.pack(self.size + 7, strategy="best_fit", window=4, pad_token_id=PADDING, labels=False)
            elif self.outputs:
                stream = stream.pack(self.size, pad_token_id=PADDING, labels=False)
        return stream.shuffle(seed=1, buffer_size=9) if self.shuffles_outputs else stream

    @property
    def packs(self):
        return self.outputs in ("pack", "best_fit")

    def rows(self, corpus):
        used = [row for source, files in enumerate(self.files) for file in files for row in corpus.rows[source][file]]
        return {row for row in used if all(row % each for each in self.moduli)}


def _joined(parts, weights):
    if len(parts) == 1:
        return parts[0]
    if not weights:
        return concatenate_datasets(parts)
    weights = [weight / sum(weights) for weight in weights]
    return interleave_datasets(parts, weights, 3, stopping_strategy="all_exhausted_without_replacement")


def _tokens(row, parts):
    return [part_of(row, index, parts) for index in range(parts)]


def _resized(batch):
    parts = len(batch["id"]) + 1
    return {"input_ids": [[part_of(row, index, parts) for row in batch["id"]] for index in range(parts)]}


def _some_files(rng):
    return tuple(sorted(rng.sample(range(5), rng.randint(1, 5))))


def _edits(recipe, rng):
    """By the name of the `allow=` that each needs."""
    source, files = rng.choice([each for each, files in enumerate(recipe.files) if files]), list(recipe.files)
    other, toggled = rng.randrange(3), list(recipe.files)
    files[source] = _some_files(rng)
    toggled[other] = () if toggled[other] and sum(map(bool, toggled)) > 1 else toggled[other] or _some_files(rng)
    shuffle = (rng.randrange(9), rng.choice([1, 5, 30, 500]), rng.choice([1, 3, 10]))
    return [
        {"files": tuple(files)},
        {"files": tuple(toggled)},
        {"weights": tuple(rng.choice([1, 2, 9]) for _ in range(3))},
        {"weights": None},
        {"shuffle": rng.choice([shuffle, shuffle, None])},
        {"shuffle": shuffle, "shuffles_each": rng.random() < 0.5},
        {"moduli": tuple(rng.sample([3, 4, 5, 7], rng.randint(0, 2)))},
        {"moduli": (rng.choice([3, 5]),), "filters_first": rng.random() < 0.5},
        {"batch_size": rng.choice([0, 4, 25])},
        {"outputs": rng.choice(["", "pack", "best_fit", "resize"]), "size": rng.choice([2, 3, 6])},
        {"shuffles_outputs": recipe.laps == 1 and rng.random() < 0.5},
        {"mixes_by": rng.choice(["", "rows", "tokens"])},
        {"mixes_by": rng.choice(["rows", "tokens"])},
        {"tokenizes": rng.random() < 0.7},
        {"laps_around_all": rng.random() < 0.5},
        {"lanes": rng.choice([1, 2, 3, 4, 8])},
        {"lanes": rng.choice([1, 2, 3, 4, 8])},
    ]


def changed(recipe, rng, edits):
    for _ in range(edits):
        recipe = replace(recipe, **rng.choice(_edits(recipe, rng)))
    return recipe


def random_recipe(rng):
    return changed(Recipe((_some_files(rng), (), ()), laps=rng.choice([1, 1, 2, 3])), rng, 12)


def most_uses(outputs):
    """Of any one token."""
    return max(Counter(token for tokens in outputs for token in tokens if token != PADDING).values(), default=0)


def used_up(outputs):
    """How often all the parts of each source row are among `outputs`, and how many rows have only some there."""
    counts = Counter(int(token) for tokens in outputs for token in tokens if token != PADDING)
    whole, partly = Counter(), 0
    for row, parts in {(token // _PARTS**2, token % _PARTS) for token in counts}:
        found = [counts[part_of(row, index, parts)] for index in range(parts)]
        whole[row] += min(found)
        partly += max(found) - min(found)
    return whole, partly


@contextmanager
def reports():
    """A list that gets, for each load with a change, the number of rows that it says will be read again."""
    found = []

    class Handler(logging.Handler):
        def emit(self, record):
            found.extend(map(int, re.findall(r"(\d+) partly used rows are read again", record.getMessage())))

    logger, handler = logging.getLogger("resumable_streams"), Handler()
    logger.addHandler(handler)
    try:
        yield found
    finally:
        logger.removeHandler(handler)
