"""What people run: shards, a shuffle buffer of 10,000, the gpt2 tokenizer and rows of 2,048 tokens."""

import os
import pickle
from functools import cache, partial
from importlib.util import find_spec
from itertools import islice
from unittest import mock

from transformers import AutoTokenizer

import resumable_streams as rs
from resumable_streams.stages.tokenize.fast import FastTokenizer
from tests.support.data import load

from .cases import forget_tokenizers
from .field import private_copy
from .harness import drain, serving, shards, side_by_side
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
    with mock.patch.object(FastTokenizer, "__call__", lambda self, texts, *_: tokenizer(texts)["input_ids"]):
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
    forget_tokenizers()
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


def local():
    paths = shards("parquet", ROWS, TEXT, count=FILES + 1)[:FILES]
    makers = {"ours": pipelines.ours, "`datasets`": pipelines.of_datasets}
    makers |= {name: make for name, make in PEERS.items() if find_spec(name.lower())}
    for name, make in makers.items():
        files, _ = private_copy(paths, name)
        open_rows = make(files, gpt2())
        states = states_by_rows(open_rows, paths) if name == "Zephon" else states_of(make, files)
        calls = {
            f"resume at {share:.0%}, s": partial(first_batch, open_rows, each) for share, each in zip(SHARES, states)
        }
        yield {"library": name, **side_by_side(calls, 3 if name == "ours" else 1)}


def run():
    yield from remote_resumes()
    yield from local()
