"""How near the order comes to a global shuffle, on a corpus that is sorted by topic and date. 0 is the nearest.

It has 48 files of about 6,000 rows of 2.5 KB, in 24 topic folders. Topics differ in size and in their rows' length.
A mixture is the total-variation distance between the topics of some rows and those of the corpus.
"""

import importlib.util
import shutil
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from datasets.distributed import split_dataset_by_node

import resumable_streams as rs
from tests.support.data import encode, library_text, load

from . import harness

TOPICS, FILES, BATCH, BUFFER, SEEDS = 24, 48, 512, 1000, range(3)


def sorted_corpus(kind):
    """The files, and by its id each row's topic and its place in its file."""
    rng, text = np.random.default_rng(0), library_text()
    weights = rng.lognormal(0, 0.6, TOPICS)
    topics = np.sort(np.r_[np.arange(TOPICS), rng.choice(TOPICS, FILES - TOPICS, p=weights / weights.sum())])
    counts, lengths = (rng.lognormal(0, 0.5, FILES) * 6000 / 1.13).astype(int), rng.lognormal(0, 0.6, TOPICS)
    sizes = np.repeat(lengths[topics], counts) * rng.lognormal(0, 0.8, counts.sum())
    sizes, starts = (sizes * 2500 / sizes.mean()).astype(int), rng.integers(len(text) // 2, size=counts.sum())
    paths = []
    for number, (topic, stop) in enumerate(zip(topics, counts.cumsum())):
        paths.append(path := harness.folder / "data" / f"order-{kind}" / f"topic-{topic:02d}" / f"{number:02d}.{kind}")
        if not path.exists():
            rows = [
                {"id": i, "text": text[starts[i] : starts[i] + sizes[i]]} for i in range(stop - counts[number], stop)
            ]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode(rows, kind, group=50))
    return paths, np.repeat(topics, counts), np.concatenate([np.arange(count) / count for count in counts])


def measures(order, topic, place):
    shares = np.bincount(topic) / len(topic)

    def mixture(rows):
        return abs(np.bincount(topic[rows], minlength=TOPICS) / len(rows) - shares).sum() / 2

    batches, twentieths = np.array_split(order, len(order) // BATCH), np.array_split(order, 20)
    dates = max(abs(place[part].mean() - 0.5) for part in twentieths)
    return np.mean(list(map(mixture, batches))), np.mean(list(map(mixture, twentieths))), dates


def ids_of(*lanes):
    """One row of each in turn."""
    return np.array([row["id"] for row in chain.from_iterable(zip_longest(*lanes)) if row])


def of_datasets(dataset, seed, lanes):
    shuffled = dataset.shuffle(seed=seed, buffer_size=BUFFER)
    return ids_of(*(split_dataset_by_node(shuffled, rank, lanes) for rank in range(lanes)))


def of_litdata(paths, seed):
    """It indexes one folder, shuffles its files, and with `low_memory` the row groups and rows inside each."""
    from .peers.litdata_peer import ParquetLoader, litdata, prepare

    folder = harness.folder / "data" / "order-litdata"
    if not (folder / "index.json").exists():
        folder.mkdir(exist_ok=True)
        prepare([shutil.copy(path, folder / Path(path).name) for path in paths], "parquet", "")
    return ids_of(litdata.StreamingDataset(str(folder), item_loader=ParquetLoader(), shuffle=True, seed=seed))


def orders(kind, paths, lanes):
    dataset = load(paths)

    def ours(seed, **options):
        return ids_of(rs.resumable(dataset, lanes=lanes).shuffle(seed, buffer_size=BUFFER, **options))

    yield "ours", ours
    yield "ours, whole files", lambda seed: ours(seed, slice_bytes=0)
    yield "datasets", lambda seed: of_datasets(dataset, seed, lanes)
    if kind == "parquet":
        yield "datasets, reshard()", lambda seed: of_datasets(dataset.reshard(), seed, lanes)
    if kind == "parquet" and lanes == 1 and importlib.util.find_spec("litdata"):
        yield "LitData", lambda seed: of_litdata(paths, seed)


def run():
    def result(name, kind, lanes, order_of):
        found = np.mean([measures(order_of(seed), topic, place) for seed in SEEDS], axis=0)
        shown = {name: f"{value:.2f}" for name, value in zip(("a batch of 512", "a twentieth", "dates"), found)}
        return {"order": name, "format": kind, "lanes": lanes, **shown}

    for kind in ("jsonl", "parquet"):
        paths, topic, place = sorted_corpus(kind)
        for lanes in (1, 8):
            yield from (result(name, kind, lanes, order_of) for name, order_of in orders(kind, paths, lanes))
    yield result("a global shuffle", "", "", lambda seed: np.random.default_rng(seed).permutation(len(topic)))
