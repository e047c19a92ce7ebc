"""The rows at some offsets of one shard. They come from the format's own reader, which enters where it can."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import compress, groupby
from typing import NamedTuple

from ...errors import logger
from ...formats.base import Anchor, Extent, Reader, Records, Row
from ...formats.seeking import Entry, Seeker
from ...storage.file import File, ReadAhead
from ...storage.settings import redact
from ..ranges import Ranges

_LARGE_FILE = 16 << 20
_MANY_ROWS = 100_000  # of a generator


class Found(NamedTuple):
    """An offset that is in neither has no row."""

    rows: dict[int, Row]
    bad: set[int]


def rows_at(reader: Reader, whole: Extent, offsets: Sequence[int], restarts: Sequence[Anchor] = ()) -> Found:
    """The reader must skip bad records, or one that is not asked for could be in the way."""
    found = Found({}, set())
    for records in records_in(reader, whole, [range(each, each + 1) for each in offsets], restarts, is_sparse=True):
        found.rows.update(zip(records.offsets(), records.rows))
        found.bad.update(records.bad)
    return found


def records_in(
    reader: Reader, whole: Extent, ranges: Ranges, restarts: Sequence[Anchor], *, is_sparse: bool = False
) -> Iterator[Records]:
    """Just those whose offsets are in `ranges`.

    Args:
        restarts: Places where a run has stood in this shard. A compressed file can be entered nowhere else.
        is_sparse: Whether it is worth a log line if the file must be read from its start.
    """
    for entry, wanted in _entries(reader, whole, ranges, restarts, is_sparse):
        extent = whole._replace(first=entry.first, stop=entry.stop)
        if reader.offsets_are_bytes and entry.stop:
            extent = extent._replace(hi=min(extent.hi, entry.stop))
        yield from _read(reader, extent, entry, wanted)


def _entries(
    reader: Reader, whole: Extent, ranges: Ranges, restarts: Sequence[Anchor], is_sparse: bool
) -> Iterator[tuple[Entry, Ranges]]:
    if restarts and min(anchor["offset"] for anchor in restarts) <= ranges[0].start:
        for anchor, wanted in groupby(ranges, partial(_last_before, restarts)):
            yield Entry(anchor), list(wanted)
        return
    done, shard = 0, whole.shard
    if reader.seeks and shard.size:
        with closing(File(shard, reader.store, known=whole.visit and whole.visit.known)) as file:
            if seeker := reader.seeker(file):
                ranges = [range(each.start, min(each.stop, seeker.end)) for each in ranges if each.start < seeker.end]
            while seeker and done < len(ranges):
                near = _near(ranges, done, seeker)
                if (entry := seeker.enter(near[0].start, near[-1].stop - 1)) is None:
                    break
                yield entry, near
                done += len(near)
    if done < len(ranges):
        is_slow = shard.size >= _LARGE_FILE if shard.url else ranges[-1].start >= _MANY_ROWS
        if is_sparse:
            logger.log(
                logging.WARNING if is_slow else logging.INFO,
                "%s cannot be entered in the middle, so it is read from its start, once, for %d rows.",
                f"{redact(shard.url)} ({shard.size / 1e6:,.1f} MB)" if shard.url else shard.name,
                len(ranges) - done,
            )
        yield Entry(), ranges[done:]


def _last_before(anchors: Sequence[Anchor], offsets: range) -> Anchor:
    return max((anchor for anchor in anchors if anchor["offset"] <= offsets.start), key=lambda anchor: anchor["offset"])


def _near(ranges: Ranges, first: int, seeker: Seeker) -> Ranges:
    stop = first + 1
    while stop < len(ranges) and ranges[stop].start - ranges[stop - 1].stop < seeker.gap:
        stop += 1
    return ranges[first:stop]


def _read(reader: Reader, extent: Extent, entry: Entry, ranges: Ranges) -> Iterator[Records]:
    starts = [each.start for each in ranges]

    def is_wanted(offset: int) -> bool:
        return offset in ranges[bisect_right(starts, offset) - 1]

    with closing(ReadAhead()) as read_ahead:
        for records in reader.read(extent, entry.anchor, read_ahead):
            passed = records.offsets() if records.rows else ()
            kept = list(map(is_wanted, passed))
            rows, offsets = list(compress(records.rows, kept)), list(compress(passed, kept))
            yield records._replace(rows=rows, offsets=offsets.copy, bad=list(filter(is_wanted, records.bad)))
            if max([-1, *passed[-1:], *records.bad]) >= ranges[-1].stop - 1:
                return
