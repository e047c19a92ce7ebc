"""What a change costs beside an unchanged resume, and what the ledger costs a run that never changes."""

import json
import logging
import multiprocessing
import resource
from functools import partial
from itertools import islice
from unittest import mock

import resumable_streams as rs
from resumable_streams.state.trail import Trailing
from tests.support.data import load

from .harness import drain, serving, shards, side_by_side, states_at
from .resume import measure

FILES, ROWS, BUFFER = 12, 20_000, 10_000
EVERYTHING = {"pipeline", "lanes", "files", "weights"}
CHANGES = {
    "nothing": {},
    "a filter": {"keep": lambda row: row["id"] % 100},
    "the seed": {"seed": 1},
    "a file": {"files": FILES + 1},
    "2 lanes to 1": {"lanes": 1},
}


def pipeline(datasets, files=FILES, seed=0, lanes=2, keep=None):
    stream = rs.resumable(datasets[files], lanes=lanes)
    return (stream.filter(keep) if keep else stream).shuffle(seed, buffer_size=BUFFER)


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
            for share, state in zip(shares, states_at(pipeline(remote), [int(each * FILES * ROWS) for each in shares])):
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
        mock.patch("resumable_streams.core.ledger.Tally.receipts", lambda self, origins: ()),
        mock.patch.object(Trailing, "__call__", lambda self, block: block._replace(origins=_NoTrail)),
    ):
        call()


class _NoTrail:
    @staticmethod
    def after(used):
        return None


def stepping(stream, rows_a_step, count=60_000):
    for number, _ in enumerate(islice(stream, count)):
        if number % rows_a_step == 0:
            stream.state_dict()


def cost_of_the_ledger():
    def tokens(batch):
        return {"input_ids": [list(text.encode()[::4]) for text in batch["text"]]}

    for name, rows, length in (("1.3 KB rows", ROWS, 1300), ("100 B rows", 60_000, 20)):
        stream = rs.resumable(load(shards("jsonl", rows, length, count=FILES + 1)[:10])).shuffle(0, buffer_size=BUFFER)
        packed = stream.map(tokens, batched=True).pack(2048 if length > 1000 else 64)
        calls = {
            "reading": lambda stream=stream: drain(islice(stream, 150_000)),
            "a state every 256 rows": partial(stepping, stream, 256),
            "a state every 8 rows": partial(stepping, stream, 8),
            "packed, a state every 8 rows": partial(stepping, packed, 8, 4000),
        }
        result = {"data": name}
        for case, call in calls.items():
            times = side_by_side({"with": call, "without": partial(without_ledger, call)})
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
