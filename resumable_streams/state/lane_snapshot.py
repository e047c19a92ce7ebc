"""Where one lane stands, and its saved form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ..core.block import Block
from ..core.node import Node
from ..core.position import START, Position
from ..core.walk import LowWater
from ..ledger.assignments import NOTHING, Assignment, Carryover, WholeFiles
from ..ledger.counters import Counters
from ..ledger.route import Route, route_named
from ..ledger.slices import Slice
from .lazy_ledger import LazyLedger, from_saved, to_saved
from .schema import LaneState
from .windows import Detacher, HintedRestart, Windows, with_restarts


class LaneSnapshot(NamedTuple):
    rows: int = 0
    position: Position = START
    lazy_ledger: LazyLedger | None = LazyLedger({})
    """None if the ledger is unknown: in a version-1 state, and after one until the lane has given a row."""
    carryover: Carryover = NOTHING
    counters: Counters = {}  # noqa: RUF012

    def after(self, rows: int, block: Block, used: int) -> "LaneSnapshot":
        """`rows` rows on, the last of which is number `used` of `block`. The block has been through `LedgerTracker`."""
        lazy_ledger = block.origins.after(used) if rows else self.lazy_ledger and LazyLedger(self.lazy_ledger)
        counters = block.origins.counters_after(used) if rows else self.counters
        return LaneSnapshot(self.rows + rows, block.position(used), lazy_ledger, self.carryover, counters)

    def state(self, root: Node, windows: Windows) -> LaneState:
        """The saved form refers to the lane's windows by name. They are added to `windows`."""
        detach = Detacher(windows)
        state = LaneState(rows=self.rows, position=with_restarts(self.position, detach))
        if self.lazy_ledger:
            state["ledger"] = to_saved(self.lazy_ledger.beyond(root, self.position))
        if self.carryover is not NOTHING:
            carryover = _still_needed(self.carryover, LowWater(root, self.position))
            state["inherited"] = with_restarts(msgspec.to_builtins(carryover), detach)
        if self.counters:
            state["counters"] = self.counters
        if detach.names:
            state["windows"] = sorted(detach.names)
        return state

    def with_restarts(self, change: Callable[[HintedRestart], HintedRestart]) -> "LaneSnapshot":
        return self.rewritten(lambda value: with_restarts(value, change))

    def rewritten(self, change: Callable[[Any], Any]) -> "LaneSnapshot":
        """With its position, and its carryover as JSON, put through `change`."""
        carryover = self.carryover
        if carryover is not NOTHING:
            carryover = msgspec.convert(change(msgspec.to_builtins(carryover)), Carryover)
        return self._replace(position=change(self.position), carryover=carryover)

    @classmethod
    def of(cls, state: LaneState) -> "LaneSnapshot":
        is_known = "ledger" in state or state["position"] == START
        lazy_ledger = LazyLedger(from_saved(state.get("ledger", {}))) if is_known else None
        carryover = msgspec.convert(state["inherited"], Carryover) if "inherited" in state else NOTHING
        counters = {name: (rows, tokens) for name, (rows, tokens) in state.get("counters", {}).items()}
        return cls(state["rows"], state["position"], lazy_ledger, carryover, counters)


def _still_needed(carryover: Carryover, low_water: LowWater) -> Carryover:
    """Without the slices that have been read since. Each can hold a bitmap and a window."""
    passes = {}
    for name, each in carryover.assignments.items():
        if not low_water.is_past(route := route_named(name)):
            passes[name] = _unread(each, route, low_water)
    return msgspec.structs.replace(carryover, assignments=passes)


def _unread(carryover: Assignment, route: Route, low_water: LowWater) -> Assignment:
    spans: list[list[Slice | WholeFiles | None]] = []
    for span, items in enumerate(carryover.spans):
        (first, row), number = low_water.mark(route, span), 0
        spans.append(kept := items.copy())
        for index, item in enumerate(items):
            if number > first:
                break
            if isinstance(item, Slice) and number < first:
                kept[index] = None
            elif isinstance(item, Slice) and row and item.place is not None:  # the position has a later place
                kept[index] = item.but(place=None)
            number += item[1] - item[0] if isinstance(item, tuple) else 1
    return msgspec.structs.replace(carryover, spans=spans)
