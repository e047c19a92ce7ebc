"""`take` and `skip`. They select by the one-lane, unshuffled order, so a hold-out set never leaks."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np

from ..core.block import START, Block, Lane, Position, Row
from ..core.node import Description, Move, Node, RestoreContext, Stage, within, wrap
from ..core.round_robin import ENDLESS, shares_of
from ..errors import ResumableError, StateMismatchError, warn
from .concat import Concat
from .convert import Convert
from .map import Map
from .shard_by_row import ShardByRow

_MOST_ROWS_COUNTED = 100_000
_MOST_LANES_COUNTED = 256


def take(node: Node, count: int) -> Node:
    count = max(0, count)
    if not node.random:
        return node.narrowed(0, count) or Select(parents=(node,), start=0, stop=count)
    warn(
        f"take({count}) after a shuffle or a random mix counts along the global order, so its rows depend on the "
        "lanes and the epoch. For a hold-out set, split before you shuffle."
    )
    return TakeInOrder(parents=(node,), count=count)


def skip(node: Node, count: int) -> Node:
    if count <= 0:
        return node
    if node.random:
        raise ResumableError(
            f"skip({count}) after a shuffle or a random mix would pass other rows on other lanes and epochs, and "
            "leak a hold-out set. Split before you shuffle: ds.skip(n).shuffle(...) and ds.take(n)."
        )
    return node.narrowed(count, None) or Select(parents=(node,), start=count, stop=None)


def counted(parent: Node, lane: Lane, anchor: Any, start: int, stop: int | None) -> Iterator[Block]:
    row, stop = anchor["row"] if anchor else 0, sys.maxsize if stop is None else stop
    if row < stop:
        cursor = parent.cursor(lane, anchor["parent"] if anchor else START)
        row += cursor.discard(start - row)
        while row < stop and (block := cursor.next_block(stop - row)):
            yield wrap(block, {"row": row}, {"row": row + len(block.rows)})
            row += len(block.rows)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Counted(Stage):
    kind: ClassVar[str] = "counted"

    start: int
    stop: int | None

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        # A filter that draws random numbers must select alike for `take` and `skip`, in every epoch.
        fixed = Lane(rebuilding=lane.rebuilding)
        return counted(self.parent, fixed, anchor, self.start, self.stop)


@dataclass(frozen=True, kw_only=True, eq=False)
class Select(_Counted):
    """Rows of a node that cannot leave the choice to its source, such as a filter.

    They are counted along one sequence and dealt by stride. For `skip` over maps of one source, that is only
    needed up to the end of the blocks that hold the skipped rows; the source's other rows are dealt as usual.
    """

    kind: ClassVar[str] = "select"

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return self._plan.open(lane, position)

    @cached_property
    def _plan(self) -> Node:
        facts = self.facts or {}
        head = self._part(0, facts["rows"], facts["head"]) if "rows" in facts else self.parent
        plan = ShardByRow(parents=(_Counted(parents=(head,), start=self.start, stop=self.stop),), reason="take or skip")
        return Concat(parents=(plan, self._part(facts["rows"], None, facts["rest"]))) if "rows" in facts else plan

    def _part(self, start: int, stop: int | None, facts: dict[str, Any]) -> Node:
        return _on_source(self.parent, replace(self._narrow_source(start, stop), facts=facts))

    def _narrow_source(self, start: int, stop: int | None) -> Node:
        *_, source = self.parent.walk()
        return source.narrowed(start, stop) or source

    @property
    def _splits(self) -> bool:
        *stages, source = self.parent.walk()
        maps_only = all(isinstance(stage, (Map, Convert)) for stage in stages)
        return self.stop is None and maps_only and source.narrowed(0, None) is not None

    def resolve(self, lanes: int) -> Node:
        node = replace(self, parents=(self.parent.resolve(1),))
        return node if node.facts is not None else replace(node, facts=node.find_facts(lanes))

    def find_facts(self, lanes: int) -> dict[str, Any]:
        if lanes == 1 or not self._splits:
            if lanes > 1 and (self.stop is None or self.stop > _MOST_ROWS_COUNTED):
                warn(f"{self.explain(lanes)}. Apply take and skip to each source, before other stages.")
            return {}
        used = 0

        def count(rows: list[Row]) -> list[Row]:
            nonlocal used
            used += len(rows)
            return rows

        *_, source = self.parent.walk()
        _on_source(self.parent, Convert(parents=(source,), transform=count, size=1)).cursor(Lane()).discard(self.start)
        head, rest = self._narrow_source(0, used).resolve(1), self._narrow_source(used, None).resolve(lanes)
        return {"rows": used, "head": head.facts, "rest": rest.facts}

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        start, stop = within((self.start, self.stop), start, stop)
        return replace(self, start=start, stop=stop, facts=None)

    def shuffled(self, seed: int | None, streams: int) -> Node:
        return self

    def arguments(self) -> Description:
        return {"rows": [self.start, self.stop]}

    def fit(self, saved: Description, context: RestoreContext) -> tuple[Node, Move]:
        before = (context.additions, context.removals)
        node, _ = super().fit(saved, context)
        if (context.additions, context.removals) != before:
            raise StateMismatchError(
                "Files have changed below a take or skip, which would now select other rows. Restore the files, "
                "or start without a state."
            )
        return node, lambda position: position

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        reach = f"the first {self.stop or self.start:,} rows" if self.stop is not None or self._splits else "ALL rows"
        return f"take or skip needs one sequence here, so each of the {lanes} lanes reads {reach} below it"


def _on_source(node: Node, source: Node) -> Node:
    return node.on(_on_source(node.parent, source)) if isinstance(node, Stage) else source


@dataclass(frozen=True, kw_only=True, eq=False)
class TakeInOrder(Stage):
    """The first rows of the global order. Each lane gives its share of them."""

    kind: ClassVar[str] = "take"

    count: int

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        lane = replace(lane, lap=0, even=lane.even or not self._counts(lane.count))  # every lap takes the same rows
        share = anchor["share"] if anchor else _shares(self, lane.count, lane.epoch, lane.seed, lane.even)[lane.index]
        for rows, origins, start, end in counted(self.parent, lane, anchor, 0, share):
            yield Block(rows, origins, {"at": {**start["at"], "share": share}}, {"at": {**end["at"], "share": share}})

    def _counts(self, lanes: int) -> bool:
        """Whether it is affordable to find out beforehand which lanes end early."""
        return self.count <= _MOST_ROWS_COUNTED and lanes <= _MOST_LANES_COUNTED

    @property
    def length(self) -> int | None:
        return None if self.parent.length is None else min(self.count, self.parent.length)

    def shuffled(self, seed: int | None, streams: int) -> Node:
        return self

    def resolve(self, lanes: int) -> Node:
        if lanes > 1 and not self._counts(lanes) and self.facts is None:
            warn(f"{self.explain(lanes)}.")
        return super().resolve(lanes)

    def arguments(self) -> Description:
        return {"count": self.count}

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        if self._counts(lanes):
            return f"take: a cold start counts the first {self.count:,} rows once in each process"
        return (
            f"take: each lane gives up to 1/{lanes} of the {self.count:,} rows; one that ends early is not made up for"
        )


@lru_cache(maxsize=8)
def _shares(node: TakeInOrder, lanes: int, epoch: int, seed: int, even: bool) -> list[int]:
    sizes, passed, positions = np.full(lanes, ENDLESS), [0] * lanes, [START] * lanes
    while True:
        shares: list[int] = shares_of(node.count, sizes, 0)[0].tolist()
        if shares == passed or lanes == 1 or not node._counts(lanes):
            return shares
        for index in (index for index in range(lanes) if shares[index] > passed[index]):
            lane = Lane(index, lanes, epoch, seed, even=even)
            positions[index], count = node.parent.advance(lane, positions[index], shares[index] - passed[index])
            passed[index] += count
            if passed[index] < shares[index]:
                sizes[index] = passed[index]
