"""`stream.exclude`. Rows are left out as late as can be, so that no shuffle or mix gives the others another place.

The sources mark them. This stage, which is always at the top of its plan, drops the marked ones. `pack` and a map that
regroups its batch leave them out earlier, since their outputs are made of several rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from ..core.block import Block
from ..core.config import Config
from ..core.dropping import DropWatch
from ..core.lane import Lane
from ..core.node import Node, Transparent, nodes_in
from ..core.plan import Plan, digest
from ..core.position import Position
from ..core.sample import Sample
from ..core.size import Size
from ..ledger.counters import PACKED, amounts_of, beside_excluded
from ..ledger.origins import Origin, is_excluded
from ..sources.base import sources_in
from ..sources.config import ALL_ROWS
from .shuffle import keeps_each_row


class ExcludeConfig(Config, frozen=True, tag="exclude"):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class Exclude(Transparent):
    counts: ClassVar[bool] = True
    depends_on_values = False

    config: ExcludeConfig = field(default_factory=ExcludeConfig)

    @property
    def is_saved(self) -> bool:
        """Its positions are its parent's, so it may come and go at any resume."""
        return False

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return _without_excluded(self.parent.open(lane, position), DropWatch(lane, self.kind))

    def size(self, of_parents: Sequence[Size]) -> Size:
        *stages, last = nodes_in(self.parent)
        source = sources_in(last)[0]
        has_each_item_once = all(map(keeps_each_row, stages)) and source.selected_rows == ALL_ROWS
        if of_parents[0].is_exact and has_each_item_once:
            return of_parents[0]._replace(rows=of_parents[0].rows - len(source.exclusions))
        return of_parents[0]._replace(is_exact=False)

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        return of_parents[0]

    def explain(self, lanes: int) -> str | None:
        count = sum(len(source.exclusions) for source in sources_in(self))
        return f"exclude: {count:,} rows are read, and then left out"


def _without_excluded(blocks: Iterator[Block], watch: DropWatch) -> Iterator[Block]:
    """A row that is left out goes with the row before it in its block, or else with the next."""
    waiting: list[Origin] = []
    start = None
    for block in blocks:
        origins = list(block.origins)
        kept = [index for index, origin in enumerate(origins) if not is_excluded(origin)]
        watch.note(origins, kept=bool(kept))
        if len(kept) == len(origins) and not waiting:
            yield block
            continue
        start = start or block.start
        waiting += origins[: kept[0] if kept else None]
        if kept:
            beside = [origins[index + 1 : stop] for index, stop in zip(kept, [*kept[1:], len(origins)])]
            beside[0] += waiting
            new = [
                beside_excluded(origins[index], own, sum(map(_documents_in, own))) for index, own in zip(kept, beside)
            ]
            yield block.only(kept, new)._replace(start=start)
            waiting, start = [], None


def _documents_in(origin: Origin) -> int:
    return round(next((rows for name, rows, _ in amounts_of(origin) if name == PACKED), 1))


def without_exclude(node: Node) -> Node:
    """The sources go on marking their rows."""
    if isinstance(node, Exclude):
        return node.parent
    return replace(node, parents=tuple(map(without_exclude, node.parents))) if node.has_exclusions else node


def with_exclude_on_top(plan: Plan) -> Plan:
    if not plan.root.has_exclusions:
        return plan
    lists = [source.exclusions.digests for source in sources_in(plan.root)]
    return replace(plan, root=Exclude(parents=(without_exclude(plan.root),)), excluded=digest(lists))
