"""`stream.split` of files: a few rows at each of many places are held out.

Each file has an endless series of places, which follows from its name and size. The larger it is, the earlier they
come in a common ranking, and the hold-out has the first ones. So added files can push places out, and never bring in
one of an old file, whose rows may have been trained on.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple, cast

from ...formats.base import Anchor, Extent, Reader, Records, Visit
from ...randomness import GOLDEN, key_of, uniform
from ...storage.file import FIRST_READ, ReadAhead
from ...storage.known import KnownFiles
from ...storage.settings import Shard
from .file_list import FileList

_FEWEST_PLACES, _MOST_ROWS_A_PLACE = 128, 256
Counts = Mapping[str, int]
"""By `file_key`, how many places a file has in one hold-out."""


class Split(NamedTuple):
    rows: int
    seed: int

    @property
    def rows_a_place(self) -> int:
        return max(1, min(self.rows // _FEWEST_PLACES, _MOST_ROWS_A_PLACE))


class _HeldAnchor(Anchor):
    held: int
    """The byte of the place that is being read. Without other keys, the anchor stands before the next place."""


def file_key(shard: Shard) -> str:
    """It stays the same when the files move, or a folder joins."""
    return f"{key_of(shard.name.rpartition('/')[2], shard.size) >> 16:012x}"


def counts_of(files: FileList, split: Split, number: int) -> dict[str, int]:
    """For the hold-out with this `number` among the source's."""
    sizes = {file_key(shard): shard.size for shard in files.shards if shard.size}
    ranked = [(uniform(key_of(split.seed, number, key), 0) / size, key) for key, size in sizes.items()]
    heapq.heapify(ranked)
    counts: dict[str, int] = {}
    for _ in range(round(split.rows / split.rows_a_place) if ranked else 0):
        rank, key = ranked[0]
        counts[key] = counts.get(key, 0) + 1
        heapq.heapreplace(ranked, (rank + 1 / sizes[key], key))
    return counts


class HoldOut:
    """The places of one `split`. Only reading tells which rows they have, and that is done when they are first met."""

    def __init__(
        self, split: Split, counts: Counts, reader: Reader, known: KnownFiles, earlier: Sequence["HoldOut"]
    ) -> None:
        self._split, self._number, self._counts, self._reader = split, len(earlier), counts, reader
        self._known, self._earlier = known, earlier
        self._found: dict[tuple[str, int, int], range] = {}

    def bytes_in(self, shard: Shard) -> list[int]:
        """Where the file's places begin. All those of a file that cannot be entered are one, at its head."""
        key = file_key(shard)
        if not (count := self._counts.get(key, 0)):
            return []
        if not self._reader.splits(shard):
            return [0]
        first = key_of(self._split.seed, self._number, key, "byte")
        return sorted({(first + step * GOLDEN) % (1 << 64) * shard.size >> 64 for step in range(count)})

    def _whole(self, shard: Shard) -> Extent:
        visit = Visit(self._known.of(shard, self._reader.store), FIRST_READ, 0) if self._reader.splits(shard) else None
        return Extent(shard, 0, shard.size, random_key=0, visit=visit)

    def offsets_at(self, shard: Shard, bytes_: Sequence[int]) -> list[range]:
        count = self._split.rows_a_place
        if not self._reader.splits(shard):  # the earlier hold-outs have the first rows of the head
            count = sum(
                each._split.rows_a_place * each._counts.get(file_key(shard), 0) for each in [*self._earlier, self]
            )
        keys = [(shard.name, shard.size, byte) for byte in bytes_]
        if missing := [key for key in keys if key not in self._found]:
            self._found.update(
                zip(missing, self._reader.rows_from(self._whole(shard), [byte for *_, byte in missing], count))
            )
        return [self._found[key] for key in keys]

    def offsets_near(self, extent: Extent) -> list[range]:
        """Those of each place that may have rows in the extent. No place reaches beyond a later one."""
        places = self.bytes_in(extent.shard)
        if places and self._reader.offsets_are_bytes:
            places = places[max(0, bisect_right(places, extent.lo) - 1) : bisect_left(places, extent.hi)]
        return self.offsets_at(extent.shard, places) if places else []

    def read(self, reader: Reader, extent: Extent, anchor: Anchor | None, read_ahead: ReadAhead) -> Iterator[Records]:
        """The rows of the places that begin in the extent."""
        shard, places = extent.shard, self.bytes_in(extent.shard)
        first = cast(_HeldAnchor, anchor)["held"] if anchor else extent.lo
        anchor = anchor if anchor and len(anchor) > 1 else None
        for index in range(bisect_left(places, first), bisect_left(places, extent.hi)):
            byte, (*before, own) = places[index], self.offsets_at(shard, places[max(0, index - 1) : index + 1])
            others = [range(max([own.start, *(each.stop for each in before)])), range(own.stop, 1 << 63)]
            part = reader.extent_with(self._whole(shard), byte, own)
            for records in reader.read(part, anchor, read_ahead) if own.stop > others[0].stop else ():
                has_ended = not records.anchor or (records.rows and records.offsets()[-1] + 1 >= own.stop)
                after = cast(_HeldAnchor, {"held": byte + 1} if has_ended else {**(records.anchor or {}), "held": byte})
                yield without(records, others)._replace(anchor=after, consumed=byte + 1, pace=None)
                if has_ended:
                    break
            anchor = None


def without(records: Records, left_out: Sequence[range]) -> Records:
    if not (left_out and (records.rows or records.bad)):
        return records
    offsets = records.offsets() if records.rows else ()
    first, last = min([*offsets[:1], *records.bad]), max([*offsets[-1:], *records.bad])
    if not (near := [each for each in left_out if each.start <= last and first < each.stop]):
        return records
    stays = [not any(offset in each for each in near) for offset in offsets]
    bad = [offset for offset in records.bad if not any(offset in each for each in near)]
    return records._replace(
        rows=list(compress(records.rows, stays)), offsets=list(compress(offsets, stays)).copy, bad=bad
    )
