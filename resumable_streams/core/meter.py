"""Timing the nodes of a lane, block by block.

`Plan.open` opens a lane through a `Meter`, and `Node` sends every `open` through `metered`. No node has code for it.
"""

import threading
from collections.abc import Callable, Iterator
from functools import wraps
from time import perf_counter
from typing import TYPE_CHECKING

from ..storage.activity import this_thread
from .block import Block
from .labels import ALL_SOURCES, Label, label_of, name_in_mix
from .lane import Lane
from .position import Position

if TYPE_CHECKING:
    from .node import Node

STORAGE = "wait for storage"
_TOP = Label(ALL_SOURCES, "record the position")
_NEVER = float("-inf")


class Account:
    """One node's time in one lane, without that of the nodes below it."""

    def __init__(self, label: Label, node: "Node | None", mix_names: tuple[str, ...], above: "Account | None") -> None:
        self.label, self.node, self.mix_names, self.above = label, node, mix_names, above
        self.seconds = self.waited = 0.0
        """`waited` is the part of a source's seconds in which it waited for storage."""
        self.returned_at = self.gave_rows_at = _NEVER
        """When it last gave a block, and one that had rows."""
        self.file = ""
        """The one that a source has read last."""

    @property
    def is_source(self) -> bool:
        return self.node is not None and not self.node.parents


class Meter:
    """The accounts of one lane. Only the thread that is reading the lane changes them."""

    def __init__(self) -> None:
        self.top = self.running = Account(_TOP, None, (), None)
        """`running` is the node whose own code runs now."""
        self._below: dict[tuple[Account, Node, tuple[int, ...]], Account] = {}
        self.activity = this_thread.activity
        """That of the thread that has read the lane last."""

    @property
    def accounts(self) -> list[Account]:
        return [self.top, *self._below.copy().values()]

    def account_for(self, node: "Node", lane: Lane) -> Account:
        """For a node that the running one opens."""
        above = self.running
        if (key := (above, node, lane.route.branches)) not in self._below:
            name = above.node and name_in_mix(node, above.node, lane.route)
            names = (*above.mix_names, name) if name else above.mix_names
            self._below[key] = Account(label_of(node, names), node, names, above)
        return self._below[key]

    def take_seconds(self) -> list[tuple[str, str, float]]:
        """Source, stage and seconds since the last call. They are plain tuples, which cost least to send."""
        taken = []
        for account in self.accounts:
            source, stage = account.label
            if account.waited:
                taken.append((source, STORAGE, account.waited))
            if account.seconds:
                taken.append((source, stage, account.seconds - account.waited))
            account.seconds = account.waited = 0.0
        return taken

    def open(self, open_lane: Callable[[], Iterator[Block]]) -> Iterator[Block]:
        """The lane's blocks. Each node that is opened for them, now or later, is timed."""
        outer, _reading.meter = _reading.meter, self
        start = perf_counter()
        try:
            return _TopBlocks(open_lane(), self)
        finally:
            self.top.seconds += perf_counter() - start
            _reading.meter = outer


class _Reading(threading.local):
    # Not a field of the lane: some stages run their parents in a lane of their own making.
    meter: Meter | None = None


_reading = _Reading()
_Open = Callable[["Node", Lane, Position], Iterator[Block]]


def metered(open_node: _Open) -> _Open:
    @wraps(open_node)
    def open(node: "Node", lane: Lane, position: Position) -> Iterator[Block]:
        if (meter := _reading.meter) is None:
            return open_node(node, lane, position)
        above, account = meter.running, meter.account_for(node, lane)
        meter.running, start = account, perf_counter()
        try:
            blocks = open_node(node, lane, position)
        finally:
            meter.running, spent = above, perf_counter() - start
            account.seconds += spent
            above.seconds -= spent
        return (_SourceBlocks if account.is_source else _Blocks)(blocks, meter, account)

    return open


class _Blocks(Iterator[Block]):
    """A node's blocks. The time for each is added to its account, and taken from that of the node that asked."""

    def __init__(self, blocks: Iterator[Block], meter: Meter, account: Account) -> None:
        self._blocks, self._meter, self._account = blocks, meter, account

    def __next__(self) -> Block:
        meter, account = self._meter, self._account
        above, meter.running = meter.running, account
        start = perf_counter()
        try:
            block = next(self._blocks)
        finally:
            meter.running = above
            account.returned_at = now = perf_counter()
            account.seconds += now - start
            above.seconds -= now - start
        if block.rows:
            account.gave_rows_at = now
        assert len(block.origins) == len(block.rows), f"{account.label.stage} must give one origin for each row"
        return block


class _SourceBlocks(_Blocks):
    def __next__(self) -> Block:
        account, activity = self._account, self._meter.activity
        waited, activity.file = activity.waited, account.file
        try:
            return _Blocks.__next__(self)
        finally:
            account.waited += activity.waited - waited
            account.file = activity.file


class _TopBlocks(Iterator[Block]):
    def __init__(self, blocks: Iterator[Block], meter: Meter) -> None:
        self._blocks, self._meter = blocks, meter

    def __next__(self) -> Block:
        meter, outer = self._meter, _reading.meter
        _reading.meter, meter.activity = meter, this_thread.activity
        start = perf_counter()
        try:
            return next(self._blocks)
        finally:
            _reading.meter = outer
            meter.top.seconds += perf_counter() - start
