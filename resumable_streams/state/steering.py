"""Noting a call of `loader.set_weights` in a snapshot."""

from collections.abc import Mapping
from dataclasses import replace

from ..stages.mix.schedule import Weights
from ..stages.mix.steered import steered, with_call
from .snapshot import Snapshot


def with_weights(snapshot: Snapshot, weights: Weights, at_rows: Mapping[int, int] | None = None) -> Snapshot:
    """`at_rows` has each lane's count of rows at the call, if that came after the snapshot."""
    plan, lanes = snapshot.plan, {}
    for number, lane in snapshot.lanes.items():
        rows = at_rows[number] - lane.rows if at_rows else 0
        lanes[number] = lane._replace(position=with_call(plan, lane.position, weights, rows))
    return replace(snapshot, plan=replace(steered(plan, weights), calls=plan.calls + 1), lanes=lanes)
