"""Moving a snapshot along the global order without making batches."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from ..core.round_robin import ENDLESS, shares_of
from ..ledger.counters import total
from .lane_snapshot import LaneSnapshot
from .lazy_ledger import LazyLedger
from .snapshot import Snapshot

EndedLanes = dict[int, int]
"""For each lane that has ended, how many of the skipped rows it had."""


def skip_rows(
    snapshot: Snapshot, count: int, gather: Callable[[EndedLanes], list[EndedLanes]] | None = None
) -> tuple[Snapshot, int]:
    """The snapshot with its lanes `count` rows on, and how many rows there were. The caller updates `snapshot.rows`.

    With `gather`, the count is of all ranks' lanes, and each rank must make this call.
    """
    lanes = dict(snapshot.lanes)
    sizes = np.full(snapshot.plan.lanes, ENDLESS if gather else 0)
    sizes[list(lanes)] = ENDLESS
    while True:
        shares, turn = shares_of(count, sizes, snapshot.turn)
        ended: EndedLanes = {}
        for number, lane in lanes.items():
            passed = lane.rows - snapshot.lanes[number].rows
            if (due := int(shares[number]) - passed) > 0:
                lanes[number] = _advanced(replace(snapshot, lanes=lanes), number, due)
                moved = lanes[number].rows - lane.rows
                if moved < due:
                    ended[number] = passed + moved
        if gather:
            ended = {number: size for each in gather(ended) for number, size in each.items()}
        if not ended:
            return replace(snapshot, lanes=lanes, turn=turn), int(shares.sum())
        sizes[list(ended)] = list(ended.values())  # the other lanes must make up for these


def _advanced(snapshot: Snapshot, number: int, count: int) -> LaneSnapshot:
    before = snapshot.lanes[number]
    with closing(snapshot.lane(number)) as lane:
        position, moved = snapshot.plan.root.advance(lane, before.position, count)
    ledger = LazyLedger(before.lazy_ledger or {}, [lane.ledger_writer.pending])
    counters = total([before.counters, lane.ledger_writer.skipped])
    return LaneSnapshot(before.rows + moved, position, ledger, before.carryover, counters)
