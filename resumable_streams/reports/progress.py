"""How far a state has come."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.labels import ALL_SOURCES
from ..core.plan import Plan
from ..core.progress import Counts, Reached, summed
from ..ledger.counters import CUT, DROPPED, EXCLUDED, NONE, PACKED, PADDED, TOKENIZED, UNCOLLATED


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


@dataclass(frozen=True)
class Progress:
    """How far a stream or a loader has come in its epoch."""

    rows: int
    """Rows handed out in this epoch."""
    read: int
    """As much of `total` as is done of the epoch. With one source, the bytes or items that have been handed out."""
    total: int
    """The bytes of all files, and the items of map-style data."""
    bad_rows: int
    bad_files: int
    sources: Mapping[str, SourceProgress]
    """By the names in `mix`."""
    pack: PackProgress
    excluded: int = 0
    """The source rows that `stream.exclude` has left out."""

    @property
    def share(self) -> float:
        """Of the epoch. For a stream without an end, the share of the data that has come at least once."""
        return min(1.0, self.read / self.total) if self.total else 1.0


def progress_of(plan: Plan, rows: int, of_ranks: Iterable[Counts], *, is_over: bool) -> Progress:
    counts, total = summed(of_ranks), plan.root.data_size
    has_take = any(measure == "numbered" for measure, _, _ in counts.measures)
    reached = Reached(counts, plan.lanes, has_run_out=is_over and not has_take)
    read = round(total * min(1.0, plan.root.share(reached)))
    sources = {
        name: SourceProgress(round(reached.given(name)[0]), round(reached.given(name)[1]), round(epochs, 6))
        for name, epochs in reached.epochs.items()
    }
    return Progress(
        rows=rows,
        read=total if is_over else read,
        total=total,
        bad_rows=round(counts.below("bad_rows") + counts.counters.get(UNCOLLATED, NONE)[0]),
        bad_files=round(counts.below("bad_files")),
        sources=sources,
        pack=PackProgress(*(round(counts.counters.get(name, NONE)[1]) for name in (PACKED, PADDED, CUT, DROPPED))),
        excluded=round(counts.counters.get(EXCLUDED, NONE)[0]),
    )


class SeenCounts(NamedTuple):
    """About what `stream.seen` and `stream.unseen` would give, without the rows that were filtered out."""

    share: float
    """Of the source's bytes."""
    seen_rows: int | None
    unseen_rows: int | None
    """None where no count tells."""


def seen_counts(plan: Plan, epoch: int, counts: Counts, progress: Progress) -> dict[str, SeenCounts]:
    """By the names in `mix`, or else under "all"."""
    by_source = {name: (each.rows, each.epochs) for name, each in progress.sources.items()}
    if not by_source:
        node, reached = plan.root, Reached(counts, plan.lanes, has_run_out=False)
        while len(node.parents) == 1 and not node.links[0].has_laps:
            node, reached = node.parents[0], reached.in_parent(node, 0)
        passes = reached.passes(node)[0] if len(node.parents) == 1 else node.share(reached)
        documents, _ = counts.counters.get(TOKENIZED) or counts.counters.get(PACKED) or (progress.rows, 0)
        by_source = {ALL_SOURCES: (round(documents), passes)}
    found = {}
    for name, (rows, passes) in by_source.items():
        share, size = 1.0 if epoch else min(1.0, passes), rows / passes if rows and passes else None
        if size is None:
            found[name] = SeenCounts(share, None if share else 0, 0 if share == 1 else None)
        else:
            found[name] = SeenCounts(share, round(size * share), round(size * (1 - share)))
    return found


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
