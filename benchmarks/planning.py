"""Planning for a large job on files of FineWeb's shape, simulated in one process: they do not exist."""

import json
import logging
import random
from dataclasses import replace
from functools import partial

import numpy as np

from resumable_streams.changes.restore import Wanted, restore
from resumable_streams.core.plan import Plan
from resumable_streams.core.position import START, at
from resumable_streams.formats.base import Shape
from resumable_streams.formats.parquet.reader import Parquet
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
FINEWEB = Shape(row=2740, unit=2_740_000, footer=700_000, footer_memory=7_000_000)
"""25,000 files of 2 GB have 18 million such row groups."""


def reading(plan, index, share, rng):
    """A lane at this share of its epoch, and in mid-window. Lanes drift apart as a random walk does."""
    streams, ledger = [], {}
    spans = plan.root.parent._spans(plan.lane(index, 0), 0)
    cells = share * spans[0].turns.length
    cell = int(min(cells + rng.gauss(0, 0.5 * cells**0.5), spans[0].turns.length - 30) / len(spans))
    for span in spans:
        number, slice_ = next(span.slices_from(max(0, cell + rng.randrange(2)) << 20))
        shard, into = span.corpus.shard(slice_), slice_.size // 2
        place = {
            "row": (slice_.lo + into) // 2740,
            "mark": [shard.size - 131072, 131072, f"{rng.getrandbits(64):016x}"],
        }
        counts = {"piece": number, "read": cell * 4_000_000, "into": into, "row": 500, "bad_rows": 0, "bad_files": 0}
        streams.append(at(counts | {"file": shard.url, "size": shard.size, "place": place}))
        done = Bits(500, rng.getrandbits(1000))
        ledger[SliceId(Route(), span.number, number)] = LedgerEntry(done, reach=slice_.hi)
    position = {
        "at": {"parent": at({"streams": streams, "given": 10**6}), "row": 10**6},
        "of": [10_000] * 2,
        "skip": 5000,
    }
    return LaneSnapshot(10**6 + 5000, position, LazyLedger(ledger))


def run():
    logging.getLogger("resumable_streams").setLevel(logging.ERROR)
    for files, lanes, ranks in ((25_000, 8, 1), (25_000, 2048, 512), (100_000, 4096, 1024)):
        rng = random.Random(0)
        sizes = [rng.randint(18 * 10**8, 22 * 10**8) for _ in range(files)]
        listed = [Shard(f"{i:06d}.parquet", size, f"/data/{i:06d}.parquet", str(i)) for i, size in enumerate(sizes)]

        def unresolved(listed=listed):
            node = shuffle(Files.of(FileList("/data/", listed), Parquet(store=Store(), cast=None)), 0, 10_000, 10)
            return Plan(node.on(replace(node.parent, facts={"format": {}, "rules": 3, "shape": FINEWEB})))

        def start_a_lane(lanes=lanes, ranks=ranks, unresolved=unresolved):
            plan = unresolved().resolve(lanes, ranks)
            return plan, plan.fingerprint, plan.open(plan.lane(0, 0), START)

        def own_size(snapshot, lanes=lanes, ranks=ranks):
            return len(json.dumps(snapshot.only(range(0, snapshot.plan.lanes, ranks), "").state())) / 1e3

        planning, (plan, _, _) = timed(start_a_lane)
        early, whole = (
            Snapshot(plan, ranks, 0, {index: reading(plan, index, share, rng) for index in range(lanes)})
            for share in (0.01, 0.9)
        )
        state = whole.state()
        loading, _ = timed(partial(restore, unresolved(), Wanted(None), state, (), None))
        changing, changed = timed(partial(restore, unresolved(), Wanted(lanes * 3 // 4), state, CHANGES, None))
        reports = np.full(lanes, order.report(16 * 8 * ranks // lanes, order.LIVE))
        ordering, _ = timed(
            lambda r=reports, n=ranks: order.destinations(order.sequence(r, 0)[0].reshape(16, -1) % n, n)
        )
        yield {
            "files, lanes, ranks": f"{files:,}, {lanes:,}, {ranks:,}",
            "million slices": sum(sizes) / plan.root.parent.slice_bytes / 1e6,
            "a lane's start s": planning,
            "loading the job's state s": loading,
            "with other lanes s": changing,
            "a rank's state KB, at 1% and 90%": f"{own_size(early):.1f}, {own_size(whole):.1f}",
            "after the change KB": own_size(changed),
            "the job's state KB": len(json.dumps(state)) / 1e3,
            "agreement KB": ranks * (48 + len(wire.dumps((reports[::ranks].tolist(), (4, (10**12, 0, 0)))))) / 1e3,
            "ordering ms a step": ordering * 1e3 / 16,
        }
