"""`take` and `skip`. They select by the one-lane, unshuffled order, so a hold-out set never leaks."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, TypedDict, cast

from ..core.arguments import whole_number
from ..core.block import Block, Row, resume
from ..core.description import Description, Settings
from ..core.lane import Lane
from ..core.node import Node, Stage, is_random, walk, within
from ..core.position import START, CountingAnchor, Position, at
from ..errors import BadDataError, ResumableError, warn
from ..ledger.origins import SourceRow, source_rows
from ..randomness import key_of
from .concat import Concat
from .convert import Convert
from .map import Map
from .shard_by_row import FixedRows, ShardByRow

COUNTED = "counted"  # the kind of the stage that does the counting
MOST_ROWS_COUNTED = 100_000
_ROWS_HASHED = 10_000


def skip(node: Node, count: int) -> Node:
    count = whole_number("The count of skip", count)
    if count <= 0:
        return node
    if is_random(node):
        raise ResumableError(
            f"skip({count}) after a shuffle or a random mix would pass other rows on other lanes and epochs, and "
            "leak a hold-out set. Split before you shuffle: ds.skip(n).shuffle(...) and ds.take(n)."
        )
    return node.narrowed(count, None) or Select(parents=(node,), start=count, stop=None)


def counted(parent: Node, lane: Lane, anchor: CountingAnchor | None, start: int, stop: int | None) -> Iterator[Block]:
    """The parent's rows `start` to `stop` in this lane."""
    row, stop = anchor["row"] if anchor else 0, sys.maxsize if stop is None else stop
    if row < stop:
        cursor = parent.cursor(lane, anchor["parent"] if anchor else START)
        row += cursor.discard(start - row)
        while row < stop and (block := cursor.next_block(stop - row)):
            before = CountingAnchor(row=row, parent=block.start)
            row += len(block.rows)
            yield block._replace(start=at(before), end=at(CountingAnchor(row=row, parent=block.end)))


class SelectResolved(TypedDict, total=False):
    chosen: str
    """What `Select.chosen` gave, if functions decide which rows there are."""
    rows: int
    """This and the next two are there if the source is split: into a head of this many rows, which holds the skipped
    ones, and the rest."""
    head: Settings | None
    rest: Settings | None


@dataclass(frozen=True, kw_only=True, eq=False)
class _Counted(Stage):
    kind: ClassVar[str] = COUNTED

    start: int
    stop: int | None

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        # A filter that draws random numbers must select alike for `take` and `skip`, in every epoch.
        fixed = Lane(rules=lane.rules, rebuilding=lane.rebuilding, open_files=lane.open_files)
        anchor = cast(CountingAnchor | None, position["at"])
        return resume(counted(self.parent, fixed, anchor, self.start, self.stop), position, lane)


@dataclass(frozen=True, kw_only=True, eq=False)
class Select(_Counted):
    """Rows of a node that cannot leave the choice to its source, such as a filter.

    Every lane counts the rows from the first one, and keeps its part of the selected ones. For `skip` over maps of one
    source, only the head of the source that holds the skipped rows is read so. The rest is divided as usual.
    """

    kind: ClassVar[str] = "select"

    under_shuffle: bool = False

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return self.expansion.open(lane, position)

    @cached_property
    def expansion(self) -> Node:
        """The nodes that it runs."""
        found = cast(SelectResolved, self.resolved or {})
        head = self._part(0, found["rows"], found["head"]) if "rows" in found else self.parent
        plan = FixedRows(parents=(_Counted(parents=(head,), start=self.start, stop=self.stop),), reason="take or skip")
        return Concat(parents=(plan, self._part(found["rows"], None, found["rest"]))) if "rows" in found else plan

    def _part(self, start: int, stop: int | None, found: Settings | None) -> Node:
        return _on_source(self.parent, replace(self._narrow_source(start, stop), resolved=found))

    def _narrow_source(self, start: int, stop: int | None) -> Node:
        *_, source = walk(self.parent)
        return source.narrowed(start, stop) or source

    @property
    def _splits(self) -> bool:
        *stages, source = walk(self.parent)
        maps_only = all(isinstance(stage, (Map, Convert)) for stage in stages)
        return self.stop is None and maps_only and source.narrowed(0, None) is not None

    def resolve(self, lanes: int) -> Node:
        node = replace(self, parents=(self.parent.resolve(1),))
        if node.resolved is not None:
            return node
        found = node._find_head(lanes)
        if any(isinstance(each, Map) and not each.one_to_one for each in walk(self)):
            found["chosen"] = node.chosen()
        return replace(node, resolved=found)

    def chosen(self) -> str:
        """A hash of which rows the count starts with. It shows whether a filter below has been edited."""
        rows: list[SourceRow] = []
        with closing(Lane()) as lane, suppress(BadDataError):  # reading will reach the damage and report it
            rows = source_rows(self.parent.cursor(lane).take(min(self.start or self.stop or 0, _ROWS_HASHED)).origins)
        return f"{key_of(*(place.offsets()[row] for place, row in dict.fromkeys(rows))):016x}"

    @property
    def is_endless(self) -> bool:
        return self.stop is None and self.parent.is_endless

    def estimate_length(self) -> float:
        start, stop = within((0, round(self.parent.estimate_length())), self.start, self.stop)
        return (stop or 0) - start

    def _find_head(self, lanes: int) -> SelectResolved:
        if self.under_shuffle and (self.stop is None or self.stop > MOST_ROWS_COUNTED):
            warn(
                "take or skip counts the rows of a filter, a batched map or a mix here, so the shuffle after it leaves "
                "the shards in their order and mixes rows only within its buffer. Apply take and skip to each source."
            )
        if lanes == 1 or not self._splits:
            if lanes > 1 and (self.stop is None or self.stop > MOST_ROWS_COUNTED):
                warn(f"{self.explain(lanes)}. Apply take and skip to each source, before other stages.")
            return {}
        used = 0

        def count(rows: list[Row]) -> list[Row]:
            nonlocal used
            used += len(rows)
            return rows

        *_, source = walk(self.parent)
        _on_source(self.parent, Convert(parents=(source,), transform=count, size=1)).cursor(Lane()).discard(self.start)
        head, rest = self._narrow_source(0, used).resolve(1), self._narrow_source(used, None).resolve(lanes)
        return {"rows": used, "head": head.resolved, "rest": rest.resolved}

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        start, stop = within((self.start, self.stop), start, stop)
        return replace(self, start=start, stop=stop, resolved=None)

    def shuffled(self, seed: int | None, streams: int) -> Node:
        return replace(self, under_shuffle=True)

    def arguments(self) -> Settings:
        return {"rows": [self.start, self.stop]}

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        is_bounded = self.stop is not None or (self._splits and (self.resolved is None or "rows" in self.resolved))
        reach = f"the first {self.stop or self.start:,} rows" if is_bounded else "ALL rows"
        return f"take or skip counts along the whole dataset, so each of the {lanes} lanes reads {reach} below it"


def layout_of(select: Description) -> Description:
    """The nodes that a saved `Select` runs, and so the shape of its positions."""
    (parent,) = select["from"]
    head: Description = {"kind": ShardByRow.kind, "from": [{"kind": _Counted.kind, "from": [parent]}]}
    return {"kind": Concat.kind, "from": [head, parent]} if "rows" in select.get("facts", {}) else head


def _on_source(node: Node, source: Node) -> Node:
    return node.on(_on_source(node.parent, source)) if isinstance(node, Stage) else source
