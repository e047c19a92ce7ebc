"""ResumableLoader beside StatefulDataLoader, on packed tokens that cost little to make."""

import statistics
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np
import torch.distributed as dist
from torch.utils.data import default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from tests.support.data import load
from tests.support.ranks import results_on_ranks

from .harness import drain, shards


def as_bytes(batch):
    return {"input_ids": [np.frombuffer(text.encode(), np.uint8) for text in batch["text"]]}


def packed(paths, **options):
    dataset = load(paths).shuffle(seed=0, buffer_size=1000).map(as_bytes, batched=True).repeat(None)
    return rs.resumable(dataset, **options).pack(2048)


def slow_collate(rows):
    end = time.perf_counter() + 0.005
    while time.perf_counter() < end:  # holds the interpreter, as Python code does
        pass
    return default_collate(rows)


def seconds_a_batch(loader, count, step=0.0, with_state=False, ready=lambda: None):
    batches = iter(loader)
    list(islice(batches, 40))
    ready()
    start = time.perf_counter()
    for _ in islice(batches, count):
        if with_state:
            loader.state_dict()
        if step:
            time.sleep(step)
    seconds = (time.perf_counter() - start) / count
    if isinstance(loader, rs.ResumableLoader):  # the stock loader's workers stop when it is dropped
        loader.close()
    return seconds


def compared(name, first, second):
    pairs = [(first(), second()) for _ in range(5)]
    a, b = map(statistics.median, zip(*pairs))
    return {"case": name, "batches/s": 1 / a, "beside": 1 / b, "ratio": b / a}


def added_on_two_ranks(paths, lanes):
    """Against the same two processes, each reading lanes of its own without a word to the other."""

    def run(rank):
        def one(together):
            stream = packed(paths, lanes=lanes) if together else packed(paths, lanes=2, rank=0, world_size=1)
            return seconds_a_batch(rs.ResumableLoader(stream, 8), 2000, ready=dist.barrier)

        return statistics.median(one(True) - one(False) for _ in range(5))

    return max(results_on_ranks(2, run))


def unmeasured():
    """The loader has no switch for its profile and its watch for stalls, so this takes them out. Forks inherit that."""
    stack = ExitStack()
    for name, nothing in {
        "core.meter.Meter.open": lambda meter, open_lane: open_lane(),
        "core.meter.Meter.take_seconds": lambda meter: [],
        "core.plan.WatchedBlocks": lambda open_lane, lane, meter: open_lane(),
        "storage.file.waiting_for_storage": nullcontext,
        "loader.profile.Timings.add": lambda *_: None,
        "loader.profile.Timings.add_batch": lambda *_: None,
    }.items():
        stack.enter_context(patch(f"resumable_streams.{name}", nothing))
    return stack


def cost_of_profile(paths, workers, turns=100, count=100):
    """Two loaders on the same rows take short turns, so that a slow spell of the machine hits both."""

    def seconds(loader, setting):
        with setting():
            start = time.perf_counter()
            drain(islice(loader, count))
            return time.perf_counter() - start

    make = partial(rs.ResumableLoader, batch_size=8, num_workers=workers, multiprocessing_context="fork")
    with make(packed(paths)) as measured, make(packed(paths)) as plain:
        pairs = [(seconds(measured, nullcontext), seconds(plain, unmeasured)) for _ in range(turns + 1)][1:]
        assert measured.profile(show=False).steps and not plain.profile(show=False).steps
    low, middle, high = statistics.quantiles([a / b for a, b in pairs])
    return {
        "profile, workers": workers,
        "batches/s": count / statistics.median(a for a, _ in pairs),
        "time with it / without": f"{middle:.3f}",
        "quartiles": f"{low:.3f} to {high:.3f}",
    }


def run():
    paths = shards("jsonl", 1500, count=4)

    def case(kind, count, collate_fn=None, **options):
        return lambda: seconds_a_batch(kind(packed(paths), 8, num_workers=2, collate_fn=collate_fn), count, **options)

    ours, stock = partial(case, rs.ResumableLoader), partial(case, StatefulDataLoader)
    yield compared("ours beside the stock loader", ours(2000), stock(1000))
    slow = {"collate_fn": slow_collate, "step": 0.02}
    ahead = case(partial(rs.ResumableLoader, collate_in="workers"), 150, **slow)
    yield compared("the same, with a 5 ms collate_fn and a 20 ms step", ahead, stock(150, **slow))
    yield compared("ours with a state at every step, beside ours without", ours(3000, with_state=True), ours(3000))
    yield compared("the same, with a 20 ms step", ours(100, step=0.02, with_state=True), ours(100, step=0.02))
    for name, lanes in (("no rows move", 4), ("rows move at every step", 3)):
        yield {"two ranks": name, "ms added a step": f"{added_on_two_ranks(paths, lanes) * 1e3:.2f}"}
    for workers in (0, 2):
        yield cost_of_profile(paths, workers)
