"""How far a state has come. A stream has no length, so this goes by bytes."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..core.block import Position
from ..core.node import Description
from .changes.sources import sources_of
from .schema import anchors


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


def counts_in(positions: Iterable[Position]) -> tuple[int, int, int]:
    """Read, bad rows and bad files."""
    positions = list(positions)
    found = list(anchors(positions, "read"))
    read, rows, files = (
        round(sum(a.get(key, 0) * part for a, part in found)) for key in ("read", "bad_rows", "bad_files")
    )
    return read, rows + round(_skipped_above_readers(positions)), files


def _skipped_above_readers(value: Any) -> float:
    if isinstance(value, list):
        return sum(map(_skipped_above_readers, value))
    if not isinstance(value, dict) or "read" in value:
        return 0
    return float((value.get("bad", 0) + _skipped_above_readers(list(value.values()))) / value.get("stride", 1))


def progress_of(plan: Description, rows: int, counts: Iterable[int]) -> Progress:
    read, bad_rows, bad_files = counts
    return Progress(rows, read, sum(map(_size, sources_of(plan))), bad_rows, bad_files)


def _size(source: dict[str, Any]) -> int:
    return int(source["files"]["bytes"] if "files" in source else source.get("items", 0))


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
