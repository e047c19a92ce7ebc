"""Having Arrow's reader accept a column chunk's metadata before Python looks at it.

On some corrupt metadata, pyarrow's `RowGroupMetaData.column()` aborts the process, whereas its reader raises an
error. So the reader opens each chunk first, on a stand-in for the file that fetches nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import pyarrow.parquet as pq

from ...storage.chunks import Damage
from ...storage.file import File
from ..arrow_errors import decoding
from ..random_access import RandomAccess

FOOTER = "the Parquet footer"
_MOST_CHUNKS = 256  # in one trial
_MOST_VALUES = 1 << 20  # in one trial; Arrow reserves memory for them although it gets none


class _Opened(Exception):
    """Arrow has accepted the metadata of a group's chunks, and asks for their first bytes."""


class Trials:
    """Tries small row groups many at a time, because a trial of one costs about 0.5 ms whatever its size.

    The trials start with four groups and grow, since a resume may need no more before its first row.
    """

    def __init__(self, file: File, metadata: pq.FileMetaData, group_rows: Sequence[int]) -> None:
        self._file, self._metadata, self._group_rows = file, metadata, group_rows
        self._passed: dict[tuple[int, ...], set[int]] = defaultdict(set)
        """The groups, by the leaves that were tried. Several threads may read one file."""
        self._failed: set[int] = set()

    def check(self, group: int, leaves: list[int]) -> None:
        """Raise `Damage` unless Arrow can open these leaf columns of the group."""
        passed = self._passed[tuple(leaves)]
        if group not in passed and group not in self._failed:
            groups = self._small_groups_from(group, len(leaves), most=4 * max(1, len(passed)))
            (passed if len(groups) > 1 and self._all_open(groups, leaves) else self._failed).update(groups)
        if group not in passed:
            self._open_one(group, leaves)
            passed.add(group)

    def _small_groups_from(self, first: int, width: int, most: int) -> range:
        stop, values = first, 0
        for rows in self._group_rows[first : first + min(most, _MOST_CHUNKS // width)]:
            values += rows * width
            if values > _MOST_VALUES:
                break
            stop += 1
        return range(first, stop)

    def _all_open(self, groups: range, leaves: list[int]) -> bool:
        """Arrow goes on to the next group when a chunk has no bytes, so one batch of an empty file opens them all."""
        starts: set[int] = set()

        def nothing(start: int, stop: int) -> bytes:
            starts.add(start)
            return b""

        try:
            self._read(nothing, groups, leaves, max(1, sum(self._group_rows[group] for group in groups)))
        except (Damage, MemoryError):  # the trials of single groups will tell which one is at fault
            return False
        return len(starts) == len(groups) * len(leaves)  # a read at each chunk's start proves that it was opened

    def _open_one(self, group: int, leaves: list[int]) -> None:
        def interrupt(start: int, stop: int) -> bytes:
            raise _Opened

        with suppress(_Opened):
            self._read(interrupt, [group], leaves, 1)

    def _read(self, read: Callable[[int, int], bytes], groups: Sequence[int], leaves: list[int], rows: int) -> None:
        source = RandomAccess(self._file, read)
        with decoding(FOOTER, source):
            reader = pq.ParquetFile(source, metadata=self._metadata, pre_buffer=False, buffer_size=64).reader
            next(reader.iter_batches(rows, list(groups), leaves, False), None)
