"""Moving along the global order without making batches."""

from dataclasses import replace

import numpy as np

from ..core.counters import total
from ..core.round_robin import ENDLESS, shares_of
from ..state.lane_snapshot import LaneSnapshot
from ..state.lazy_ledger import LazyLedger
from ..state.snapshot import Snapshot
from .peers import NoPeers, Tag


def skip_rows(snapshot: Snapshot, count: int, peers: NoPeers, tag: Tag) -> tuple[Snapshot, int]:
    """The snapshot `count` rows of the peers' lanes on, and how many rows there were."""
    plan, lanes = snapshot.plan, dict(snapshot.lanes)
    sizes = np.full(plan.lanes, ENDLESS if peers.size > 1 else 0)
    sizes[list(lanes)] = ENDLESS
    while True:
        shares, turn = shares_of(count, sizes, snapshot.turn)
        ended: dict[int, int] = {}
        for number, lane in lanes.items():
            passed = lane.rows - snapshot.lanes[number].rows
            if (due := int(shares[number]) - passed) > 0:
                lanes[number] = _advanced(replace(snapshot, lanes=lanes), number, due)
                moved = lanes[number].rows - lane.rows
                ended |= {number: passed + moved} if moved < due else {}
        # The other lanes must make up for those that ended.
        ended = {number: size for each in peers.gather(tag, ended) for number, size in each.items()}
        if not ended:
            moved = int(shares.sum())
            rows = snapshot.rows + moved * snapshot.world_size // peers.size
            return replace(snapshot, lanes=lanes, turn=turn, rows=rows), moved
        sizes[list(ended)] = list(ended.values())


def _advanced(snapshot: Snapshot, number: int, count: int) -> LaneSnapshot:
    before, lane = snapshot.lanes[number], snapshot.lane(number)
    position, moved = snapshot.plan.root.advance(lane, before.position, count)
    lazy_ledger, counters = (
        LazyLedger(before.lazy_ledger or {}, [lane.ledger_writer.pending]),
        total([before.counters, lane.ledger_writer.skipped]),
    )
    return LaneSnapshot(before.rows + moved, position, lazy_ledger, before.inherited, counters)
