"""One lane of a mix of 20 and of 200 Parquet sources, each shuffled with a buffer of 10,000, tokenized and packed.

A source has two files of 6,000 rows of 2.5 KB, in groups of 1,000. Each case runs in a new process, and memory is what
it adds to that process after the imports.
"""

import logging
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import numpy as np
import psutil
from transformers import AutoTokenizer

import resumable_streams as rs
from tests.support.data import load

from . import harness

ROWS = 20_000  # of 2,048 tokens


def as_bytes(texts):
    return [np.frombuffer(text.encode(), np.uint8)[::4] for text in texts]


def linked(number, paths):
    """A folder of its own for each source, with the same bytes."""
    folder = harness.folder / "data" / "many-sources" / f"{number:03d}"
    folder.mkdir(parents=True, exist_ok=True)
    links = [folder / f"{number}-{index}.parquet" for index in range(len(paths))]
    for link, path in zip(links, paths):
        if not link.exists():
            link.hardlink_to(path)
    return links


def measured(files, uses_gpt2):
    logging.getLogger("resumable_streams").setLevel(logging.ERROR)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2") if uses_gpt2 else as_bytes
    datasets, process = list(map(load, files)), psutil.Process()
    sizes = [process.memory_info().rss]

    def watch():
        while True:
            sizes.append(process.memory_info().rss)
            time.sleep(0.02)

    def make():
        sources = {f"s{n}": rs.resumable(each).shuffle(0, buffer_size=10_000) for n, each in enumerate(datasets)}
        sources = {name: each.tokenize(tokenizer) for name, each in sources.items()}
        return rs.mix(sources, {name: 1 + n % 7 for n, name in enumerate(sources)}, by="tokens").pack(2048)

    def first_batch(state=None):
        stream = make()
        if state:
            stream.load_state_dict(state)
        list(islice(rows := iter(stream), 8))
        return stream, rows

    threading.Thread(target=watch, daemon=True).start()
    first, (stream, rows) = harness.timed(first_batch)
    harness.drain(islice(rows, ROWS // 2))
    seconds, _ = harness.timed(lambda: harness.drain(islice(rows, ROWS)))
    peak, state = max(sizes) - sizes[0], stream.state_dict()
    rows.close()
    return peak / 1e6, first, ROWS * 2048 / seconds / 1e6, harness.timed(lambda: first_batch(state))[0]


def run():
    paths = harness.shards("parquet", 6000, 2500, count=2)
    for uses_gpt2 in (True, False):
        found = {}
        for count in (20, 200):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                files = [linked(number, paths) for number in range(count)]
                memory, first, rate, resume = found[count] = pool.submit(measured, files, uses_gpt2).result()
            yield {
                "sources": count,
                "tokenizer": "gpt2" if uses_gpt2 else "next to free",
                "MB": memory,
                "first batch s": f"{first:.2f} ({first / found[20][1]:.1f}x)",
                "M tokens/s": f"{rate:.2f} ({rate / found[20][2]:.0%})",
                "resume s": resume,
            }
