"""What a change costs beside an unchanged resume, and what the ledger costs a run that never changes."""

import json
import logging
import multiprocessing
import resource
import time
from functools import partial
from itertools import islice
from unittest import mock

import resumable_streams as rs
from resumable_streams.state.lazy_ledger import LedgerTracker
from tests.support.data import load

from .harness import drain, serving, shards, side_by_side, states_at
from .loader import as_bytes
from .resume import measure

FILES, ROWS, BUFFER = 12, 20_000, 10_000
EVERYTHING = {"pipeline", "lanes", "files", "weights"}


def is_not_a_hundredth(batch):
    return [number % 100 > 0 for number in batch["id"]]


def is_not_a_fiftieth(batch):
    return [number % 50 > 0 for number in batch["id"]]


CHANGES = {
    "nothing": {},
    "the filter": {"keep": is_not_a_fiftieth},
    "the seed": {"seed": 1},
    "a file": {"files": FILES + 1},
    "2 lanes to 1": {"lanes": 1},
}


def pipeline(datasets, files=FILES, seed=0, lanes=2, keep=is_not_a_hundredth):
    return rs.resumable(datasets[files], lanes=lanes).filter(keep, batched=True).shuffle(seed, buffer_size=BUFFER)


def first_batch(make, state, allow):
    stream = make()
    stream.load_state_dict(state, allow=allow)
    return list(islice(stream, 8))


def cost_of_a_change():
    with serving() as server:
        for kind in ("jsonl", "parquet", "jsonl.gz"):
            paths = shards(kind, ROWS, 1300, count=FILES + 1)
            remote = {count: load(server.urls(paths[:count])) for count in (FILES, FILES + 1)}
            # At 8% each lane's first window is nearly used up, which is the worst place for a change.
            shares = (0.01, 0.08, 0.5, 0.99)
            for share, state in zip(
                shares, states_at(pipeline(remote), [int(each * FILES * ROWS * 0.99) for each in shares])
            ):
                costs = {
                    name: measure(
                        server,
                        partial(first_batch, partial(pipeline, remote, **edit), state, EVERYTHING if edit else ()),
                        3,
                    )
                    for name, edit in CHANGES.items()
                }
                seconds, megabytes, _ = costs.pop("nothing")
                ratios = {name: f"{each[0] / seconds:.2f}, {each[1] / megabytes:.2f}" for name, each in costs.items()}
                yield {
                    "format": kind,
                    "at": f"{share:.0%}",
                    "unchanged ms": seconds * 1e3,
                    "unchanged MB": megabytes,
                    **ratios,
                }


def without_ledger(call):
    """Runs `call` with the ledger switched off at the top of each lane, and in states."""
    with (
        mock.patch("resumable_streams.ledger.writer.LedgerWriter.updates", lambda self, origins: ()),
        mock.patch.object(LedgerTracker, "__call__", lambda self, block: block._replace(origins=_NoLedger)),
    ):
        call()


class _NoLedger:
    @staticmethod
    def after(used):
        return None

    @staticmethod
    def counters_after(used):
        return {}


def stepping(stream, steps, seconds):
    with rs.ResumableLoader(stream, batch_size=8, num_workers=2) as loader:
        for _ in islice(loader, steps):
            loader.state_dict()
            time.sleep(seconds)


def cost_of_the_ledger():
    for name, rows, length in (("1.3 KB rows", ROWS, 1300), ("100 B rows", 60_000, 20)):
        stream = rs.resumable(load(shards("jsonl", rows, length, count=FILES + 1)[:10])).shuffle(0, buffer_size=BUFFER)
        packed = stream.map(as_bytes, batched=True).pack(2048 if length > 1000 else 128)
        calls = {
            "reading": lambda stream=stream: drain(islice(stream, 150_000)),
            "a state at every step of 20 ms": partial(stepping, packed, 100, 0.02),
            "the same with no time for the step": partial(stepping, packed, 1000, 0),
        }
        result = {"data": name}
        for case, call in calls.items():
            times = side_by_side({"with": call, "without": partial(without_ledger, call)}, 11)
            result[case] = f"{times['with'] / times['without'] - 1:+.1%}"
        states = states_at(stream, list(range(0, 30_000, 499)))
        yield result | {"most bytes in a state": max(len(json.dumps(each["lanes"]["0"]["ledger"])) for each in states)}


def peak_megabytes(paths, lanes, state):
    logging.getLogger("resumable_streams").setLevel(logging.ERROR)
    stream = rs.resumable(load(paths), lanes=lanes).shuffle(0, buffer_size=2000)
    start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if state:
        stream.load_state_dict(state, allow={"lanes"})
    drain(islice(stream, 20_000))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start) / 1e3, stream.state_dict()


def memory():
    paths = shards("jsonl", ROWS, 1300, count=FILES + 1)
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        many, state = pool.apply(peak_megabytes, (paths, 64, None))
        few, _ = pool.apply(peak_megabytes, (paths, 4, state))
        from_the_start, _ = pool.apply(peak_megabytes, (paths, 4, None))
    yield {"64 lanes, MB": many, "changed to 4": few, "4 from the start": from_the_start}


def run():
    logging.getLogger("resumable_streams").setLevel(logging.ERROR)
    yield from memory()
    yield from cost_of_a_change()
    yield from cost_of_the_ledger()
