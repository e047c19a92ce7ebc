"""`take` and `skip`. They select by the one-lane, unshuffled order, so a hold-out set never leaks."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypedDict, cast

from ..core.arguments import whole_number
from ..core.block import Block, Row, countable, resume
from ..core.config import Config, Facts
from ..core.cursor import Cursor
from ..core.inputs import Link
from ..core.lane import Lane
from ..core.node import Node, Stage, is_random, nodes_in
from ..core.position import START, CountingAnchor, Position, at
from ..core.progress import Measures, Reached
from ..core.sample import Sample
from ..core.shuffling import Shuffling
from ..core.size import Size, within
from ..errors import BadDataError, ResumableError, warn
from ..ledger.origins import SourceRow, source_rows
from ..randomness import key_of
from ..sources.base import LEAK, Pinned, Source, sources_in
from ..sources.config import Rows
from .concat import Concat
from .convert import Convert, RowByRow
from .counting import MOST_ROWS_COUNTED
from .map import Map
from .shard_by_row import FixedRows

_ROWS_HASHED = 10_000


def skip(node: Node, count: int) -> Node:
    count = whole_number("The count of skip", count)
    if count <= 0:
        return node
    if is_random(node):
        raise ResumableError(
            f"skip({count}) after a shuffle or a random mix would pass other rows on other lanes and epochs, and "
            "leak a hold-out set. Split before you shuffle: train, held_out = rs.resumable(ds).split(n)."
        )
    return node.narrowed(count, None) or Select(config=SelectConfig((count, None)), parents=(node,))


def counted(parent: Node, lane: Lane, anchor: CountingAnchor | None, start: int, stop: int | None) -> Iterator[Block]:
    """The parent's rows `start` to `stop` in this lane."""
    row, stop = anchor["row"] if anchor else 0, sys.maxsize if stop is None else stop
    if row < stop:
        position = anchor["parent"] if anchor else START
        cursor = Cursor(countable(parent.open(lane, position)), position)
        row += cursor.discard(start - row)
        while row < stop and (block := cursor.next_block(stop - row)):
            before = CountingAnchor(row=row, parent=block.start)
            row += len(block.rows)
            yield block._replace(start=at(before), end=at(CountingAnchor(row=row, parent=block.end)))


def counted_rows(position: Position) -> Measures:
    anchor = cast(CountingAnchor | None, position["at"])
    return {"numbered": anchor["row"] + position.get("skip", 0)} if anchor else {}


class SelectConfig(Config, frozen=True, tag="select"):
    rows: Rows

    @property
    def name(self) -> str:
        return "take or skip"


class _CountedConfig(Config, frozen=True, tag="counted"):
    pass


class SelectFacts(TypedDict, total=False):
    chosen: str
    """What `Select.chosen` gave, if functions decide which rows there are."""
    rows: int
    """This and the next two are there if the source is split: into a head of this many rows, which holds the skipped
    ones, and the rest."""
    head: Facts | None
    rest: Facts | None


@dataclass(frozen=True, kw_only=True, eq=False)
class _Counted(Stage):
    depends_on_values = False

    config: _CountedConfig = field(default_factory=_CountedConfig)
    rows: Rows

    def measures(self, position: Position) -> Measures:
        return counted_rows(position)

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        # A filter that draws random numbers must select alike for `take` and `skip`, in every epoch.
        fixed = Lane(rules=lane.rules, rebuilding=lane.rebuilding, open_files=lane.open_files)
        anchor = cast(CountingAnchor | None, position["at"])
        return resume(counted(self.parent, fixed, anchor, *self.rows), position, lane)


@dataclass(frozen=True, kw_only=True, eq=False)
class Select(Stage, Pinned):
    """Rows of a node that cannot leave the choice to its source, such as a filter.

    Every lane counts the rows from the first one, and keeps its part of the selected ones. For `skip` over maps of one
    source, only the head of the source that holds the skipped rows is read so. The rest is divided as usual.
    """

    depends_on_values = False

    config: SelectConfig
    under_shuffle: bool = False

    @property
    def start(self) -> int:
        return self.config.rows[0]

    @property
    def stop(self) -> int | None:
        return self.config.rows[1]

    @property
    def found(self) -> SelectFacts:
        return cast(SelectFacts, self.facts or {})

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return self.expansion.open(lane, position)

    @cached_property
    def expansion(self) -> Node:
        """The nodes that it runs."""
        found = self.found
        head = self._part(0, found["rows"], found["head"]) if "rows" in found else self.parent
        plan = FixedRows(parents=(_Counted(parents=(head,), rows=self.config.rows),), reason="take or skip")
        return Concat(parents=(plan, self._part(found["rows"], None, found["rest"]))) if "rows" in found else plan

    def _part(self, start: int, stop: int | None, found: Facts | None) -> Node:
        return on_source(self.parent, replace(self._narrow_source(start, stop), facts=found))

    def _narrow_source(self, start: int, stop: int | None) -> Node:
        *_, source = nodes_in(self.parent)
        return source.narrowed(start, stop) or source

    @property
    def _splits(self) -> bool:
        *stages, source = nodes_in(self.parent)
        maps_only = all(isinstance(stage, (Map, RowByRow)) for stage in stages)
        return self.stop is None and maps_only and source.narrowed(0, None) is not None

    def resolve(self, lanes: int) -> Node:
        node = replace(self, parents=(self.parent.resolve(1),))
        if node.facts is not None:
            return node
        found = node._find_head(lanes)
        if any(isinstance(each, Map) and not each.one_to_one for each in nodes_in(self)):
            found["chosen"] = node.chosen()
        return replace(node, facts=found)

    def chosen(self) -> str:
        """A hash of which rows the count starts with. It shows whether a filter below has been edited."""
        rows: list[SourceRow] = []
        with closing(Lane()) as lane, suppress(BadDataError):  # reading will reach the damage and report it
            cursor = self.parent.on_scratch().cursor(lane)
            rows = source_rows(cursor.take(min(self.start or self.stop or 0, _ROWS_HASHED)).origins)
        return f"{key_of(*(place.offsets()[row] for place, row in dict.fromkeys(rows))):016x}"

    def size(self, of_parents: Sequence[Size]) -> Size:
        return super().size(of_parents).selected(*self.config.rows)

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        return of_parents[0].selected(*self.config.rows)

    def _find_head(self, lanes: int) -> SelectFacts:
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

        *_, source = nodes_in(self.parent)
        counting = on_source(self.parent, Convert(parents=(source,), transform=count, batch_size=1))
        counting.on_scratch().cursor(Lane()).discard(self.start)
        head, rest = self._narrow_source(0, used).resolve(1), self._narrow_source(used, None).resolve(lanes)
        return {"rows": used, "head": head.facts, "rest": rest.facts}

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        return replace(self, config=SelectConfig(within(self.config.rows, start, stop)), facts=None)

    def shuffled(self, shuffling: Shuffling) -> Node:
        return replace(self, under_shuffle=True)

    @cached_property
    def links(self) -> Sequence[Link]:
        return [Link(is_branch=True, is_read_by_all=True)]

    def share(self, reached: Reached) -> float:
        if "rows" in self.found:  # it reads the head of its source, and then the rest
            parts = self.expansion
            head, rest = reached.in_parent(parts, 0).in_parent(parts.parents[0], 0), reached.in_parent(parts, 1)
            return (head.get("read") + rest.get("read")) / max(1, self.data_size)
        by_rows = reached.in_parent(self, 0).get("numbered") / (self.stop or math.inf)
        return max(by_rows, *reached.passes(self))

    @property
    def why_pinned(self) -> str:
        return f"a take or skip, which would now select other rows. {LEAK}"

    @property
    def selected_rows(self) -> Rows:
        return self.config.rows

    @property
    def divided_source(self) -> Source | None:
        return sources_in(self)[0] if "rows" in self.found else None

    def chooses_other_rows(self) -> bool:
        return "chosen" in self.found and self.found["chosen"] != self.chosen()

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        is_bounded = self.stop is not None or (self._splits and (self.facts is None or "rows" in self.facts))
        reach = f"the first {self.stop or self.start:,} rows" if is_bounded else "ALL rows"
        return f"take or skip counts along the whole dataset, so each of the {lanes} lanes reads {reach} below it"


def on_source(node: Node, source: Node) -> Node:
    return node.on(on_source(node.parent, source)) if isinstance(node, Stage) else source
