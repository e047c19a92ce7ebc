"""`loader.set_weights`: new weights for the outermost mix, from each lane's next row on.

The blocks that the stages above the mix have in hand must come out as they were. So a call is only noted in the lane's
position. Whoever opens the lane there probes how far the mix must go for the lane's next row, and the weights hold from
that count. It depends on the position alone, and so not on workers, ranks, kills or how far anyone had read ahead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from ...core.block import Block
from ...core.config import Config
from ...core.lane import Lane
from ...core.node import Node, Transparent
from ...core.plan import Plan
from ...core.position import Position
from ...core.sample import Sample
from ...core.size import Size
from ...core.steering import Probe, SavedSteering, SetWeights, Switch
from ...core.tapes import Tapes
from ...errors import ResumableError
from ...sources.base import Pinned
from ..pack.packing import PackConfig
from .mixer import MixAnchor
from .node import Mix
from .schedule import Schedule, Weights

_PAST_EMPTY_ROWS = 0.5  # a row without tokens starts at the same count as the next one


class SteeredConfig(Config, frozen=True, tag="set_weights"):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class Steered(Transparent):
    """The top of a plan whose weights have been set."""

    depends_on_values = False

    config: SteeredConfig = field(default_factory=SteeredConfig)
    weights: SetWeights
    """For a lane that starts, in a new epoch or after a change."""

    @property
    def is_saved(self) -> bool:
        return False

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        inner, steering = _split(position, self.weights)
        if steering["calls"]:
            return self._through_calls(lane, inner, steering)
        blocks = self.parent.open(replace(lane, switches=steering["switches"]), inner)
        return (_noting(block, steering, steering) for block in blocks)

    def _through_calls(self, lane: Lane, position: Position, steering: SavedSteering) -> Iterator[Block]:
        switches, ((rows, weights), *later) = steering["switches"], steering["calls"]
        cursor = self.parent.cursor(replace(lane, switches=switches), position) if rows else None
        for left in reversed(range(rows)):
            if not (cursor and (block := cursor.next_block(1))):
                return
            before, steering = steering, SavedSteering(switches=switches, calls=[(left, weights), *later])
            yield _noting(block, before, steering)
            position, lane.ledger_writer.pending = block.end, {}
        switch = (self._count_after_next_row(lane, position, switches) + _PAST_EMPTY_ROWS, weights)
        earlier = [each for each in switches if each[0] < switch[0]]
        yield from self.open(lane, {**position, "weights": SavedSteering(switches=[*earlier, switch], calls=later)})

    def _count_after_next_row(self, lane: Lane, position: Position, switches: Sequence[Switch]) -> float:
        probe, pending = Probe(), lane.ledger_writer.pending.copy()
        self.parent.cursor(replace(lane, switches=switches, probe=probe), position).ready()
        lane.ledger_writer.pending = pending
        return probe.count

    def size(self, of_parents: Sequence[Size]) -> Size:
        return of_parents[0]

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        return of_parents[0]

    def explain(self, lanes: int) -> str | None:
        return f"set_weights: {list(self.weights)} hold in place of the schedule" if self.weights else None


def _split(position: Position, weights: SetWeights) -> tuple[Position, SavedSteering]:
    inner = position.copy()
    return inner, inner.pop("weights", SavedSteering(switches=[(0.0, weights)], calls=[]))


def _noting(block: Block, before: SavedSteering, after: SavedSteering) -> Block:
    between: list[Position] = [{**each, "weights": before} for each in block.between]
    return Block(*block[:2], {**block.start, "weights": before}, {**block.end, "weights": after}, between)


def _way_to_mix(root: Node) -> list[Node] | None:
    """From the top down to a mix that each lane reads once, and by itself."""
    way = [root]
    while not isinstance(node := way[-1], Mix):
        if len(node.parents) != 1 or isinstance(node, Pinned) or node.links[0].has_laps or node.links[0].is_read_by_all:
            return None
        way.append(node.parents[0])
    return way


def steerable_names(root: Node) -> list[str] | None:
    way = _way_to_mix(root)
    return cast(Mix, way[-1]).config.names if way else None


def checked_weights(root: Node, weights: object) -> Weights:
    """Plain numbers for all sources. None gives none, which stands for the schedule."""
    if (names := steerable_names(root)) is None:
        raise ResumableError(
            "set_weights needs a stream of rs.mix, without repeat, skip or a map with indices after the mix. To repeat "
            "its sources, use max_epochs."
        )
    if weights is None:
        return {}
    if isinstance(weights, dict):
        weights = {name: each.item() if getattr(each, "ndim", 1) == 0 else each for name, each in weights.items()}
    (found,) = Schedule({0: cast(Weights, weights)}).points.values()
    if unknown := [name for name in found if name not in names]:
        raise ValueError(f"weights names {unknown[0]!r}, and the sources are {names}.")
    if missing := [name for name in names if name not in found]:
        raise ValueError(f"Source {missing[0]!r} has no weight. Give it one, or 0 if it is not to be read.")
    return {name: found[name] for name in names}


def has_schedule(root: Node) -> bool:
    way = _way_to_mix(root)
    return bool(way and len(cast(Mix, way[-1]).schedule.points) > 1)


def steered(plan: Plan, weights: Weights) -> Plan:
    """The plan must have `steerable_names`."""
    below = plan.root.parent if isinstance(plan.root, Steered) else plan.root
    return replace(plan, root=Steered(parents=(below,), weights=_in_order(weights)), weights=weights)


def _in_order(weights: Weights) -> SetWeights:
    return [weights[name] for name in sorted(weights)]


def with_call(plan: Plan, position: Position, weights: Weights, rows: int) -> Position:
    """A position in `plan`, for a call that comes `rows` rows of the lane after it."""
    inner, steering = _split(position, _in_order(plan.weights or {}))
    anchor, calls = _anchor_of_mix(plan.root, inner), list(steering["calls"])
    rows -= sum(earlier for earlier, _ in calls)
    if not (inner["at"] or rows):
        return {**inner, "weights": SavedSteering(switches=[(0.0, _in_order(weights))], calls=[])}
    if calls and not rows:  # the lane has given no row since the last call
        rows, _ = calls.pop()
    over = sum(start <= anchor["since"] for start, _ in steering["switches"]) - 1 if anchor else 0
    switches = steering["switches"][max(0, over) :]
    return {**inner, "weights": SavedSteering(switches=switches, calls=[*calls, (rows, _in_order(weights))])}


def _anchor_of_mix(root: Node, position: Position) -> MixAnchor | None:
    node = root.expansion
    while position["at"] and not isinstance(node, Mix):
        node, position = node.parents[0].expansion, node.inputs(position["at"])[0].position
    return cast(MixAnchor | None, position["at"])


def tapes_for(root: Node, *, rows_may_be_changed: bool) -> Tapes | None:
    """None if a function of the user's could change a row in place, after the mix has given it."""
    above = _way_to_mix(root) or []
    for node in reversed(above):
        if isinstance(node.config, PackConfig):  # it copies the tokens
            return Tapes()
        if node.config.kind in ("map", "filter"):
            return None
    return Tapes() if above and not rows_may_be_changed else None


def forget_before(tapes: Tapes, root: Node, position: Position) -> None:
    if anchor := _anchor_of_mix(root, position):
        places = anchor["sources"]
        tapes.forget(lambda source: (places[source]["lap"], places[source].get("row", 0)))
