"""Moving along the global order without making batches."""

from dataclasses import replace

import numpy as np

from ..point import LanePoint, Point
from ..stages.turns import ENDLESS, shares_of
from .peers import Alone, Tag


def skip_rows(point: Point, count: int, peers: Alone, tag: Tag) -> tuple[Point, int]:
    """The point `count` rows of the peers' lanes on, and how many rows there were."""
    plan, lanes = point.plan, dict(point.lanes)
    sizes = np.full(plan.lanes, ENDLESS if peers.size > 1 else 0)
    sizes[list(lanes)] = ENDLESS
    while True:
        shares, turn = shares_of(count, sizes, point.turn)
        ended: dict[int, int] = {}
        for number, lane in lanes.items():
            passed = lane.rows - point.lanes[number].rows
            if (due := int(shares[number]) - passed) > 0:
                position, moved = plan.root.advance(plan.lane(number, point.epoch), lane.position, due)
                lanes[number] = LanePoint(lane.rows + moved, position)
                ended |= {number: passed + moved} if moved < due else {}
        # The other lanes must make up for those that ended.
        ended = {number: size for each in peers.gather(tag, ended) for number, size in each.items()}
        if not ended:
            total = int(shares.sum())
            return replace(
                point, lanes=lanes, turn=turn, rows=point.rows + total * point.world_size // peers.size
            ), total
        sizes[list(ended)] = list(ended.values())
