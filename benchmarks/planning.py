"""Planning for a large job, simulated in one process: the files have sizes but do not exist."""

import json
import logging
import random
from functools import partial

import numpy as np

from resumable_streams.changes.restore import Wanted, restore
from resumable_streams.core.plan import Plan
from resumable_streams.core.position import START, at
from resumable_streams.formats.text import Text
from resumable_streams.ledger.bits import Bits
from resumable_streams.ledger.route import Route
from resumable_streams.ledger.slices import SliceId
from resumable_streams.ledger.writer import LedgerEntry
from resumable_streams.loader import order, wire
from resumable_streams.sources.files.file_list import FileList
from resumable_streams.sources.files.node import Files
from resumable_streams.stages.shuffle import shuffle
from resumable_streams.state.lane_snapshot import LaneSnapshot
from resumable_streams.state.lazy_ledger import LazyLedger
from resumable_streams.state.snapshot import Snapshot
from resumable_streams.storage.settings import Shard, Store

from .harness import timed

CHANGES = {"pipeline", "lanes"}


def reading(plan, index, rng):
    """A lane in the middle of its epoch, and of a window: ten open files, each with 1,000 rows half handed on."""
    streams, ledger = [], {}
    source = plan.root.parent
    for span, slices in enumerate(source.spans(plan.lane(index, 0))):
        number = len(slices) // 2
        slice_, shard = slices[number], source.corpus.shard(slices[number])
        into = slice_.size // 2
        place = {"offset": slice_.lo + into, "mark": [slice_.lo + into, 131072, f"{rng.getrandbits(64):016x}"]}
        counts = {"piece": number, "read": into, "into": into, "row": into // 2700, "bad_rows": 0, "bad_files": 0}
        streams.append(at(counts | {"file": shard.url, "size": shard.size, "place": place}))
        done = Bits(into // 2700, rng.getrandbits(1000))
        ledger[SliceId(Route(), span, number)] = LedgerEntry(done, reach=slice_.lo + into + 2_700_000)
    files = at({"streams": streams, "turn": 0, "live": list(range(len(streams))), "given": 10**6})
    position = {"at": {"parent": files, "row": 10**6}, "of": [10_000, 10_000], "skip": 5000}
    return LaneSnapshot(10**6 + 5000, position, LazyLedger(ledger))


def run():
    logging.getLogger("resumable_streams").setLevel(logging.ERROR)
    for files, lanes, ranks in ((1000, 40, 10), (10_000, 408, 102), (100_000, 4096, 1024)):
        rng = random.Random(0)
        listed = [Shard(f"{i:06d}.txt", rng.randint(10**8, 10**9), f"/data/{i:06d}.txt") for i in range(files)]

        def unresolved(listed=listed, seed=0):
            files = Files.of(FileList("/data/", listed), Text(store=Store(), cast=None))
            return Plan(shuffle(files, seed, 10_000, 10))

        def plan_one_rank(lanes=lanes, ranks=ranks, unresolved=unresolved):
            plan = unresolved().resolve(lanes, ranks)
            return plan, plan.fingerprint, [plan.open(plan.lane(index, 0), START) for index in range(0, lanes, ranks)]

        planning, (plan, _, _) = timed(plan_one_rank)
        whole = Snapshot(plan, ranks, 0, {index: reading(plan, index, rng) for index in range(lanes)})
        state, own = whole.state(), whole.only(range(0, lanes, ranks), "").state()
        loading, _ = timed(partial(restore, unresolved(), Wanted(None), state, (), None))
        changing, changed = timed(partial(restore, unresolved(seed=1), Wanted(lanes * 3 // 4), state, CHANGES, None))
        reports = np.full(lanes, order.report(16 * 8 * ranks // lanes, order.LIVE))
        ordering, _ = timed(
            lambda r=reports, n=ranks: order.destinations(order.sequence(r, 0)[0].reshape(16, -1) % n, n, 8)
        )
        yield {
            "files, lanes, ranks": f"{files:,}, {lanes:,}, {ranks:,}",
            "planning s": planning,
            "loading the job's state s": loading,
            "loading it with a change s": changing,
            "a rank's state KB": len(json.dumps(own)) / 1e3,
            "after the change KB": len(json.dumps(changed.only(range(0, changed.plan.lanes, ranks), "").state())) / 1e3,
            "the job's state KB": len(json.dumps(state)) / 1e3,
            "agreement KB": ranks * (48 + len(wire.dumps((reports[::ranks].tolist(), (4, (10**12, 0, 0)))))) / 1e3,
            "ordering ms a step": ordering * 1e3 / 16,
        }
