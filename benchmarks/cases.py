"""One side of `against`. It uses only public names, so that it runs on other commits too."""

import gc
import logging
import sys
import warnings
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import datasets
import numpy as np
from transformers import AutoTokenizer

import resumable_streams as rs
from tests.support.data import load

from . import field, harness, stages
from .harness import drain, serving, shards, states_at, timed

FILES, ROWS, TEXT, BUFFER = 12, 20_000, 1300, 10_000
EVERYTHING = {"pipeline", "lanes", "files", "weights"}


def forget_tokenizers():
    """A resume is in a new process, which has neither a tokenizer's hash nor its engine."""
    if fast := sys.modules.get("resumable_streams.stages.tokenize.fast"):
        fast._last_defined.clear()
        sys.modules["resumable_streams.stages.tokenize.accelerator"]._accelerators.clear()


def reading(make, rows=None):
    return lambda: drain(islice(make(), rows))


def resuming(make, state_of, allow=()):
    """The state is made at the first call, which is not counted."""

    def first_batch():
        forget_tokenizers()
        stream = make()
        stream.load_state_dict(state_of(), allow=allow)
        return list(islice(stream, 8))

    return first_batch


def state_after(make, rows):
    return cache(lambda: states_at(make(), [rows])[0])


def of_field():
    for name, (kind, count, length, group) in field.CASES.items():
        make = partial(rs.resumable, load(shards(kind, count, length, group=group)))
        yield f"field: {name}", reading(make)
        yield f"field: {name}, resume at 90%", resuming(make, state_after(make, count * 9 // 10))


def of_stages():
    for name, rows, length in (("2.7 KB rows", 10_000, 2700), ("100 B rows", 100_000, 20)):
        parts, weights = [load([path]) for path in shards("jsonl", rows, length, count=3)], [0.5, 0.3, 0.2]
        mixed = datasets.interleave_datasets(parts, weights, 0, stopping_strategy="all_exhausted_without_replacement")
        yield f"stages: interleave_datasets, {name}", reading(partial(rs.resumable, mixed))
        make = partial(rs.mix, dict(zip("abc", parts)), dict(zip("abc", weights)), max_epochs=1)
        yield f"stages: rs.mix, {name}", reading(make)
    for name, data in stages.map_style_data().items():
        yield f"stages: {name}", partial(drain, rs.resumable(data).shuffle(0))
    yield "stages: one of 30 keys", partial(drain, rs.resumable(load(stages.wide_file())).select_columns("text"))


def of_pipeline(server):
    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**9)

    def packed(dataset, lanes=1):
        return rs.resumable(dataset, lanes=lanes).shuffle(0, buffer_size=BUFFER).tokenize(gpt2).pack(2048)

    local = load(shards("parquet", ROWS, TEXT, count=FILES + 1)[:FILES])
    yield "pipeline: 500 rows", reading(partial(packed, local), 500)
    for kind, lanes in (("parquet", 1), ("parquet", 8), ("jsonl.gz", 1), ("jsonl.zst", 1)):
        make = partial(packed, load(server.urls(shards(kind, ROWS, TEXT, count=FILES + 1)[:FILES])), lanes)
        yield f"pipeline: resume of {kind}, lanes={lanes}", resuming(make, state_after(make, 4000))


def of_changes(server):
    def filtered(dataset, every=100, seed=0, lanes=2):
        stream = rs.resumable(dataset, lanes=lanes)
        stream = stream.filter(lambda batch: np.array(batch["id"]) % every > 0, batched=True)
        return stream.shuffle(seed, buffer_size=BUFFER)

    for kind in ("jsonl", "parquet", "jsonl.gz"):
        urls = server.urls(shards(kind, ROWS, TEXT, count=FILES + 1))
        make = partial(filtered, load(urls[:FILES]))
        state_of = state_after(make, FILES * ROWS * 8 // 100)
        yield f"changes: {kind}, nothing", resuming(make, state_of)
        edits = {"the filter": {"every": 50}, "the seed": {"seed": 1}, "2 lanes to 1": {"lanes": 1}}
        for name, edit in edits.items():
            yield f"changes: {kind}, {name}", resuming(partial(make, **edit), state_of, EVERYTHING)
        yield f"changes: {kind}, a file", resuming(partial(filtered, load(urls)), state_of, EVERYTHING)
    stream = rs.resumable(load(shards("jsonl", 60_000, 20, count=FILES + 1)[:10])).shuffle(0, buffer_size=BUFFER)
    yield "changes: reading with the ledger", reading(lambda: stream, 150_000)

    def stepping():
        with rs.ResumableLoader(stream, batch_size=8, num_workers=2) as loader:
            for _ in islice(loader, 1000):
                loader.state_dict()

    yield "changes: a state at every step", stepping


def of_checks(server):
    """Cheap functions, beside which the checks of a resume cost most."""
    files = shards("jsonl", 60_000, 20, count=FILES + 1)[:10]
    recipes = {
        "a plain map": lambda stream: stream.map(lambda row: {"size": len(row["text"])}),
        "a plain filter": lambda stream: stream.filter(lambda row: row["id"] % 10),
        "a batched map": lambda stream: stream.map(lambda rows: {"size": list(map(len, rows["text"]))}, batched=True),
        "a map and pack": lambda stream: stream.map(lambda row: {"input_ids": [row["id"]] * 100}).pack(512),
    }
    for name, recipe in recipes.items():

        def make(dataset, recipe=recipe, size=1000 if "pack" in name else BUFFER):
            return recipe(rs.resumable(dataset)).shuffle(0, buffer_size=size)

        local, remote = partial(make, load(files)), partial(make, load(server.urls(files)))
        yield f"checks: reading, {name}", reading(local, 8000 if "pack" in name else 80_000)
        yield f"checks: local resume, {name}", resuming(local, state_after(local, 15_500))
        yield f"checks: remote resume, {name}", resuming(remote, state_after(remote, 15_500))
    yield "checks: reading zstd", reading(partial(rs.resumable, load(shards("jsonl.zst", 100_000, TEXT))))


def serve():
    """Answers "next" with the name of the next case, and "time" with the seconds of one run of it."""
    harness.folder = Path(sys.argv[1])
    warnings.simplefilter("ignore")
    logging.getLogger("resumable_streams").setLevel(logging.ERROR)
    gc.freeze()
    with serving() as server:
        cases = chain(of_field(), of_stages(), of_pipeline(server), of_changes(server), of_checks(server))
        for question in sys.stdin:
            if question.strip() == "next":
                name, call = next(cases, ("", None))
                print(name, flush=True)
            else:
                print(timed(call)[0], flush=True)


if __name__ == "__main__":
    serve()
