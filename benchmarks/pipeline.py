"""What people run: shards, a shuffle buffer of 10,000, the gpt2 tokenizer and rows of 2,048 tokens."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from unittest import mock

from transformers import AutoTokenizer

import resumable_streams as rs
from resumable_streams.stages.tokenize.encoders import _FastTokenizer
from tests.support.data import load

from .field import private_copy
from .harness import drain, serving, shards, side_by_side, timed
from .peers import pipelines
from .peers.pipelines import BUFFER, LENGTH
from .resume import measure

FILES, ROWS, TEXT, BATCH = 12, int(os.environ.get("ROWS", 20_000)), 1300, 8
SHARES = (0.01, 0.5, 0.9)
PEERS = {"Grain": pipelines.of_grain, "Zephon": pipelines.of_zephon}
_REAL_DOCUMENTS = 2000


@cache
def gpt2():
    return AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**9)


class Hurrying:
    """Counts documents. Until shortly before `stop` it makes up their tokens, or each position would take minutes."""

    def __init__(self):
        self.count = self.stop = 0

    def __call__(self, texts, **options):
        self.count += len(texts)
        if self.count + _REAL_DOCUMENTS < self.stop:
            return {"input_ids": [[0] * 20] * len(texts)}
        return gpt2()(texts, return_attention_mask=False)


def states_of(make, paths, **options):
    """At each share of the documents."""
    tokenizer, states = Hurrying(), []
    is_ours = make is pipelines.ours
    with mock.patch.object(_FastTokenizer, "__call__", lambda self, texts, *_: tokenizer(texts)["input_ids"]):
        rows, state_of = make(paths, gpt2() if is_ours else tokenizer, **options)()
        for share in SHARES:
            tokenizer.stop = share * FILES * ROWS
            while tokenizer.count < tokenizer.stop:
                next(rows)
            drain(islice(rows, 3))
            states.append(pickle.dumps(state_of()))
    return states


def states_by_rows(open_rows, paths):
    """For Zephon, whose resume replays from further back, and so needs the real tokens."""
    count, (rows, state_of), states = (
        rs.resumable(load(paths)).tokenize(gpt2()).pack(LENGTH).estimate().rows,
        open_rows(),
        [],
    )
    for before, share in zip([0, *SHARES], SHARES):
        drain(islice(rows, int((share - before) * count)))
        states.append(pickle.dumps(state_of()))
    return states


def first_batch(open_rows, state):
    rows, _ = open_rows(pickle.loads(state))
    return list(islice(rows, BATCH)), rows  # closing the iterator is not timed


def remote_resumes():
    with serving(latency=0.02) as server:
        for kind in ("parquet", "jsonl.gz", "jsonl.zst"):
            paths = shards(kind, ROWS, TEXT, count=FILES + 1)[:FILES]
            urls, window = server.urls(paths), sum(map(os.path.getsize, paths)) * BUFFER / (FILES * ROWS) / 1e6
            ours, theirs = pipelines.ours(urls, gpt2()), pipelines.of_datasets(urls, gpt2())
            states = zip(SHARES, states_of(pipelines.ours, paths), states_of(pipelines.of_datasets, paths))
            many = states_of(pipelines.ours, paths, lanes=8) if kind == "parquet" else []
            for number, (share, own, other) in enumerate(states):
                seconds, megabytes, _ = measure(server, partial(first_batch, ours, own), 5)
                slow, fetched, _ = measure(server, partial(first_batch, theirs, other), 1)
                result = {"format": kind, "at": f"{share:.0%}", "ours s": seconds, "ours MB": megabytes}
                result |= {"the window's MB": window, "`datasets` s": slow, "`datasets` MB": fetched}
                result |= {"times as fast": slow / seconds, "8 lanes over 1": ""}
                if many:
                    on_8 = partial(first_batch, pipelines.ours(urls, gpt2(), lanes=8), many[number])
                    result["8 lanes over 1"] = measure(server, on_8, 3)[0] / seconds
                yield result


def speed_and_memory(make, paths):
    """Tokens a second over the rows of two shuffle windows, and the peak in MB. It runs in a new process."""
    rows, count = make(paths, gpt2())()[0], 2 * BUFFER * TEXT // 2 // LENGTH
    seconds, _ = timed(lambda: drain(islice(rows, count)))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return count * LENGTH / seconds, int(status["VmHWM"].split()[0]) / 1e3


def tokenizer_alone(paths):
    texts = [row["text"] for row in islice(rs.resumable(load(paths)), 2 * BUFFER)]
    batches = (gpt2()(texts[at : at + 1000], return_attention_mask=False) for at in range(0, len(texts), 1000))
    seconds, tokens = timed(lambda: sum(len(ids) for batch in batches for ids in batch["input_ids"]))
    return tokens / seconds


def local():
    paths = shards("parquet", ROWS, TEXT, count=FILES + 1)[:FILES]
    makers = {"ours": pipelines.ours, "`datasets`": pipelines.of_datasets}
    makers |= {name: make for name, make in PEERS.items() if find_spec(name.lower())}
    alone = tokenizer_alone(paths)
    for name, make in makers.items():
        files, _ = private_copy(paths, name)
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            speed, peak = pool.submit(speed_and_memory, make, files).result()
        open_rows = make(files, gpt2())
        states = states_by_rows(open_rows, paths) if name == "Zephon" else states_of(make, files)
        calls = {
            f"resume at {share:.0%}, s": partial(first_batch, open_rows, each) for share, each in zip(SHARES, states)
        }
        times = side_by_side(calls, 3 if name == "ours" else 1)
        yield {
            "library": name,
            **times,
            "M tokens/s": speed / 1e6,
            "of the tokenizer's own": f"{speed / alone:.0%}",
            "peak MB": peak,
        }


def run():
    yield from remote_resumes()
    yield from local()
