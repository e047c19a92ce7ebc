"""How far a state has come. A stream has no length, so this goes by bytes."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

from ..core.description import Description, sources_of
from ..core.route import route_named
from ..sources.indexed import Indexed, IndexedAnchor
from ..sources.span_reader import SpanAnchor
from .lane_snapshot import LaneSnapshot
from .positions import SPAN, LowWater, walk_position


class Progress(NamedTuple):
    rows: int
    """Rows handed out in this epoch."""
    read: int
    """Bytes of files, or items of map-style data, before the blocks in hand."""
    total: int
    bad_rows: int = 0
    bad_files: int = 0

    @property
    def share(self) -> float:
        return min(1.0, self.read / self.total) if self.total else 1.0


class Counts(NamedTuple):
    read: int
    bad_rows: int
    bad_files: int


def counts_in(plan: Description, lanes: Iterable[LaneSnapshot]) -> Counts:
    read = bad_rows = bad_files = 0.0
    for lane in lanes:
        bad_rows, bad_files = bad_rows + lane.inherited.bad_rows, bad_files + lane.inherited.bad_files
        read += _read_before_change(plan, lane)
        for kind, position, part, *_ in walk_position(plan, lane.position):
            bad_rows += part * position.get("bad", 0)
            if kind == Indexed.kind and position["at"]:
                read += part * cast(IndexedAnchor, position["at"])["read"]
            elif kind == SPAN and position["at"]:
                span = cast(SpanAnchor, position["at"])
                read += part * span["read"]
                bad_rows += part * span["bad_rows"]
                bad_files += part * span["bad_files"]
    return Counts(round(read), round(bad_rows), round(bad_files))


def _read_before_change(plan: Description, lane: LaneSnapshot) -> int:
    """Of the pass that the lane is on, in each source."""
    read: dict[tuple[int, ...], int] = {}
    low_water = LowWater(plan, lane.position) if lane.inherited.passes else None
    for route, each in sorted((route_named(name), each.read) for name, each in lane.inherited.passes.items()):
        if low_water and not low_water.is_past(route):
            read.setdefault(route.branches, each)
    return sum(read.values())


def progress_of(plan: Description, rows: int, counts: Iterable[Counts]) -> Progress:
    """`counts` has one entry for each rank."""
    read, bad_rows, bad_files = map(sum, zip(*counts))
    total = sum(source["files"]["bytes"] if "files" in source else source["items"] for source in sources_of(plan))
    return Progress(rows, read, total, bad_rows, bad_files)


def with_progress(rows: Any, **options: Any) -> Iterator[Any]:
    """Iterate a stream or a ResumableLoader under a tqdm bar of bytes, with the time left. `options` go to tqdm."""
    from tqdm.auto import tqdm

    start, due = rows.progress(), 0.0
    with tqdm(total=start.total, initial=start.read, **{"unit": "B", "unit_scale": True, **options}) as bar:
        for item in rows:
            if time.monotonic() >= due:  # a position costs more than a row
                bar.update(rows.progress().read - bar.n)
                due = time.monotonic() + 0.2
            yield item
        bar.update(rows.progress().read - bar.n)
