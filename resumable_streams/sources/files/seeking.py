"""The rows at some offsets of one shard. They come from the format's own reader, which enters where it can."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ...errors import logger
from ...formats.base import Anchor, Extent, Reader, Row
from ...formats.seeking import Entry, Seeker
from ...storage.file import File, ReadAhead
from ...storage.settings import Shard, redact

_LARGE_FILE = 16 << 20
_MANY_ROWS = 100_000  # of a generator


class Found(NamedTuple):
    """An offset that is in neither has no row."""

    rows: dict[int, Row]
    bad: set[int]


def rows_at(reader: Reader, whole: Extent, offsets: Sequence[int], restarts: Sequence[Anchor] = ()) -> Found:
    """`offsets` rise. The reader must skip bad records, or one that is not asked for could be in the way.

    `restarts` are places where a run has stood in this shard. A compressed file can be entered nowhere else.
    """
    found = Found({}, set())
    for entry, wanted in _entries(reader, whole.shard, offsets, restarts):
        extent = whole._replace(first=entry.first, stop=entry.stop)
        if reader.offsets_are_bytes and entry.stop:
            extent = extent._replace(hi=min(extent.hi, entry.stop))
        _read(reader, extent, entry, wanted, found)
    return found


def _entries(
    reader: Reader, shard: Shard, offsets: Sequence[int], restarts: Sequence[Anchor]
) -> Iterator[tuple[Entry, Sequence[int]]]:
    if restarts and min(anchor["offset"] for anchor in restarts) <= offsets[0]:
        for anchor, wanted in groupby(offsets, partial(_last_before, restarts)):
            yield Entry(anchor), list(wanted)
        return
    done = 0
    if reader.seeks and shard.size:
        with closing(File(shard, reader.store)) as file:
            seeker = reader.seeker(file)
            offsets = [offset for offset in offsets if not seeker or offset < seeker.end]
            while seeker and done < len(offsets):
                near = _near(offsets, done, seeker)
                if (entry := seeker.enter(near[0], near[-1])) is None:
                    break
                yield entry, near
                done += len(near)
    if done < len(offsets):
        is_slow = shard.size >= _LARGE_FILE if shard.url else offsets[-1] >= _MANY_ROWS
        logger.log(
            logging.WARNING if is_slow else logging.INFO,
            "%s cannot be entered in the middle, so it is read from its start, once, for %d rows.",
            f"{redact(shard.url)} ({shard.size / 1e6:,.1f} MB)" if shard.url else shard.name,
            len(offsets) - done,
        )
        yield Entry(), offsets[done:]


def _last_before(anchors: Sequence[Anchor], offset: int) -> Anchor:
    return max((anchor for anchor in anchors if anchor["offset"] <= offset), key=lambda anchor: anchor["offset"])


def _near(offsets: Sequence[int], first: int, seeker: Seeker) -> Sequence[int]:
    stop = first + 1
    while stop < len(offsets) and offsets[stop] - offsets[stop - 1] <= seeker.gap:
        stop += 1
    return offsets[first:stop]


def _read(reader: Reader, extent: Extent, entry: Entry, offsets: Sequence[int], found: Found) -> None:
    wanted = set(offsets)
    with closing(ReadAhead()) as read_ahead:
        for records in reader.read(extent, entry.anchor, read_ahead):
            passed = records.offsets() if records.rows else ()
            found.rows.update((offset, row) for offset, row in zip(passed, records.rows) if offset in wanted)
            found.bad.update(wanted.intersection(records.bad))
            if max([-1, *passed[-1:], *records.bad]) >= offsets[-1]:
                return
