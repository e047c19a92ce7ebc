"""Planning for a large job, simulated in one process: the files have sizes but do not exist."""

import json
import random

import numpy as np

import resumable_streams as rs
from resumable_streams.core.plan import Plan
from resumable_streams.core.position import START
from resumable_streams.formats.text import Text
from resumable_streams.loader import order, wire
from resumable_streams.sources.file_list import FileList
from resumable_streams.sources.files import Files
from resumable_streams.stages.shuffle import shuffle
from resumable_streams.state.restore import restore
from resumable_streams.state.snapshot import LaneSnapshot, Snapshot
from resumable_streams.storage.settings import Shard, Store
from tests.support.data import load

from .harness import shards, timed


def real_lane():
    """The state of one lane with ten files open, which stands for each lane's."""
    stream = rs.resumable(load(shards("jsonl", 600, count=200, group=200)).shuffle(seed=0))
    next(iter(stream))
    return LaneSnapshot(**stream.state_dict()["lanes"]["0"])


def run():
    lane = real_lane()
    for files, lanes, ranks in ((1000, 40, 10), (10_000, 408, 102), (100_000, 4096, 1024)):
        rng = random.Random(0)
        listed = [Shard(f"{i:06d}.txt", rng.randint(10**8, 10**9), f"/data/{i:06d}.txt") for i in range(files)]

        def unresolved(listed=listed):
            return Plan(shuffle(Files(files=FileList("/data/", listed), reader=Text(store=Store())), 0, 10_000, 10))

        def plan_one_rank(lanes=lanes, ranks=ranks, unresolved=unresolved):
            plan = unresolved().resolve(lanes, ranks)
            return plan, plan.fingerprint, [plan.open(index, 0, START) for index in range(0, lanes, ranks)]

        planning, (plan, _, _) = timed(plan_one_rank)
        whole = Snapshot(plan, ranks, 0, dict.fromkeys(range(lanes), lane))
        state, own = whole.state(), whole.only(range(0, lanes, ranks), "").state()
        loading, _ = timed(lambda state=state, unresolved=unresolved: restore(unresolved(), None, state, (), None))
        reports = np.full(lanes, order.report(16 * 8 * ranks // lanes, order.LIVE))
        ordering, _ = timed(
            lambda r=reports, n=ranks: order.destinations(order.sequence(r, 0)[0].reshape(16, -1) % n, n)
        )
        yield {
            "files, lanes, ranks": f"{files:,}, {lanes:,}, {ranks:,}",
            "planning s": planning,
            "loading the job's state s": loading,
            "a rank's state KB": len(json.dumps(own)) / 1e3,
            "the job's state KB": len(json.dumps(state)) / 1e3,
            "agreement KB": ranks * (48 + len(wire.dumps((reports[::ranks].tolist(), (4, (10**12, 0, 0)))))) / 1e3,
            "ordering ms a step": ordering * 1e3 / 16,
        }
