"""How far a state has come."""

import time
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from ..core.counters import CUT, DROPPED, NONE, PACKED, PADDED, UNCOLLATED
from ..core.description import Description
from ..core.route import Route
from .counts import Counts, summed
from .share import Shares, size_of


class SourceProgress(NamedTuple):
    """What a source of `mix` has given in this epoch of the stream."""

    rows: int
    tokens: int
    epochs: float
    """How many passes over it that makes."""


class PackProgress(NamedTuple):
    """Counts of tokens."""

    packed: int = 0
    """In the rows that were handed out, without the padding."""
    padded: int = 0
    cut: int = 0
    """Those of the packed ones that are in another row than the start of their document."""
    dropped: int = 0
    """By `overflow`, and in rows that would have had no loss."""


class _Totals(NamedTuple):
    rows: int
    """Rows handed out in this epoch."""
    read: int
    """As much of `total` as is done of the epoch. With one source, the bytes or items that have been handed out."""
    total: int
    """The bytes of all files, and the items of map-style data."""
    bad_rows: int = 0
    bad_files: int = 0


class Progress(_Totals):
    # These two are no fields, because programs unpack the five.
    sources: Mapping[str, SourceProgress] = MappingProxyType({})
    """By the names in `mix`."""
    pack: PackProgress = PackProgress()

    @property
    def share(self) -> float:
        """Of the epoch. For a stream without an end, the share of the data that has come at least once."""
        return min(1.0, self.read / self.total) if self.total else 1.0

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, sources={dict(self.sources)}, pack={self.pack})"


def progress_of(plan: Description, lanes: int, rows: int, of_ranks: Iterable[Counts], *, is_over: bool) -> Progress:
    counts, total = summed(of_ranks), size_of(plan)
    shares = Shares(counts, lanes, is_over=is_over)
    read = round(total * min(1.0, shares.of(plan, Route())))
    bad_rows = counts.bad_rows + counts.counters.get(UNCOLLATED, NONE)[0]
    progress = Progress(rows, total if is_over else read, total, round(bad_rows), round(counts.bad_files))
    progress.sources = {
        name: SourceProgress(round(shares.given(name)[0]), round(shares.given(name)[1]), round(epochs, 6))
        for name, epochs in shares.epochs.items()
    }
    progress.pack = PackProgress(
        *(round(counts.counters.get(name, NONE)[1]) for name in (PACKED, PADDED, CUT, DROPPED))
    )
    return progress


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
