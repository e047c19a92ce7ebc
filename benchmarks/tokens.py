"""Tokens a second of CPU: Parquet of real text, a shuffle buffer of 10,000, a tokenizer, and rows of 2,048 tokens.

Each case runs in a new process, and is timed after a start in which windows fill and engines load. "The engine alone"
gets the same shuffled texts from memory, and leaves its ids in a flat buffer of 32-bit numbers.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

import resumable_streams as rs
from resumable_streams.stages.tokenize.accelerator import finish_loading
from tests.support.data import load

from . import harness, real_text
from .field import private_copy
from .peers import pipelines
from .peers.pipelines import BUFFER, LENGTH
from .tokenizers_used import tokenizer_named

TOKENIZERS = os.environ.get("TOKENIZERS", "gpt2,SmolLM2,Llama 3").split(",")
SECONDS, BATCH = 4, 8


def batches_of_texts(files):
    texts = [row["text"] for row in rs.resumable(load(files)).shuffle(0, buffer_size=BUFFER)]
    return (texts[start : start + 100] for start in range(0, len(texts), 100))


def by_transformers(files, tokenizer):
    batches = batches_of_texts(files)
    return (sum(map(len, tokenizer(texts, return_attention_mask=False)["input_ids"])) for texts in batches)


def by_engine(files, tokenizer):
    engine = pipelines.fastokens_of(tokenizer)
    return (len(engine.encode_batch_flat(texts)[0]) // 4 for texts in batches_of_texts(files))


def by_memory_map(files, tokenizer):
    """Rows in a random order, from the page cache, with labels."""
    path = harness.folder / "tokens-of-the-limit.bin"
    np.zeros(100_000 * LENGTH, np.uint32).tofile(path)
    rows = np.asarray(np.memmap(path, np.uint32, "r")).reshape(-1, LENGTH)
    return (len(rows[i].astype(np.int64).copy()) for i in np.random.default_rng(0).permutation(len(rows)))


def ours(files, tokenizer, **options):
    return rs.resumable(load(files)).shuffle(0, buffer_size=BUFFER).tokenize(tokenizer, **options)


def mixed(files, tokenizer):
    sources = {name: ours(files, tokenizer) for name in "abc"}
    return rs.mix(sources, {"a": 7, "b": 2, "c": 1}, by="tokens").pack(LENGTH, strategy="best_fit", position_ids=True)


def rows_of(make, files, tokenizer):
    return (LENGTH for _ in make(files, tokenizer))


def through_a_worker(files, tokenizer):
    loader = rs.ResumableLoader(ours(files, tokenizer).pack(LENGTH), BATCH, 1, multiprocessing_context="fork")
    return (batch["input_ids"].numel() for batch in loader)


def of_peer(make):
    return partial(rows_of, lambda files, tokenizer: make(files, tokenizer)()[0])


CASES = {
    "a call through transformers": by_transformers,
    "ours": partial(rows_of, lambda *given: ours(*given).pack(LENGTH)),
    "ours, through a worker (wall clock)": through_a_worker,
    "ours, three sources and best fit": partial(rows_of, mixed),
    "ours, engine=False": partial(rows_of, lambda *given: ours(*given, engine=False).pack(LENGTH)),
    "`datasets`": of_peer(pipelines.of_datasets),
    "Grain": of_peer(pipelines.of_grain),
    "Zephon": of_peer(pipelines.of_zephon),
    "LitData, with fastokens": of_peer(pipelines.of_litdata),
    "the engine alone": by_engine,
    "a pre-tokenized memory map": by_memory_map,
}
PEERS = ("Grain", "Zephon", "LitData")


def measured(case, files, name, folder):
    harness.folder, os.environ["FASTOKENS_BPE_THREADS"] = folder, "1"
    clock = time.perf_counter if "worker" in case else time.process_time
    counts, tokens, start = CASES[case](files, tokenizer_named(name)), 0, time.perf_counter()
    while tokens < 6e6 and (not tokens or time.perf_counter() < start + SECONDS or case.startswith("ours")):
        tokens += next(counts)
        finish_loading()
        if case.endswith("=False") and tokens > 1e6:
            break
    tokens, start = 0, clock()
    while clock() < start + SECONDS and (some := list(islice(counts, 10))):
        tokens += sum(some)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return tokens / (clock() - start) / 1e6, int(status["VmHWM"].split()[0]) / 1e3


def run():
    for case in CASES:
        if (peer := case.partition(",")[0]) in PEERS and not find_spec(peer.lower()):
            continue
        found = {}
        for name in TOKENIZERS:
            files, _ = private_copy(real_text.files(), peer)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found[name] = pool.submit(measured, case, files, name, harness.folder).result()
        speeds = {f"{name}, M tokens/s": speed for name, (speed, _) in found.items()}
        is_a_pipeline = CASES[case] not in (by_transformers, by_engine, by_memory_map, through_a_worker)
        yield {
            "case": case,
            **speeds,
            f"peak MB with {TOKENIZERS[0]}": found[TOKENIZERS[0]][1] if is_a_pipeline else "",
        }
