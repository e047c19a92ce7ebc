"""The bytes that an order of slices divides: files, or parts of them, laid end to end.

An order keeps its layout through a change of files. A file that has left becomes a gap, so no other cell moves.
"""

import base64
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate

import msgspec

from ...ledger.assignments import WholeFiles
from ...ledger.slices import Slice
from ...ledger.turns import Order

Part = Slice | int
"""Unread bytes of a file, or the size of a gap."""
_Packed = list[Slice | WholeFiles | int]


class Layout:
    """Two files of 300 and 100 bytes, in two cells:

    >>> files = {0: Slice(file=0, hi=300), 1: Slice(file=1, hi=100)}
    >>> layout = Layout(files.values(), files)
    >>> [(each.file, each.lo, each.hi) for each in layout.slices_in(1, count=2, grain=None)]
    [(0, 200, 300), (1, 0, 100)]
    """

    def __init__(self, parts: Iterable[Part], whole_files: Mapping[int, Slice]) -> None:
        self._parts, self._whole_files = list(parts), whole_files
        self._starts = [0, *accumulate(map(_size_of, self._parts))]
        self.size = sum(_size_of(part) for part in self._parts if isinstance(part, Slice))
        """Without the gaps."""

    @classmethod
    def parse(cls, text: str, whole_files: Mapping[int, Slice]) -> "Layout":
        parts: list[Part] = []
        for item in msgspec.json.decode(zlib.decompress(base64.b64decode(text)), type=_Packed):
            if isinstance(item, tuple):
                parts += (whole_files[file] for file in range(*item) if file in whole_files)
            else:
                parts.append(item)
        return cls(parts, whole_files)

    def text(self) -> str:
        items: _Packed = []
        for part in self._parts:
            last = items[-1] if items else None
            if isinstance(part, int) and isinstance(last, int):
                items[-1] = last + part
            elif isinstance(part, int) or part != self._whole_files[part.file]:
                items.append(part)
            elif isinstance(last, tuple) and last[1] == part.file:
                items[-1] = (last[0], part.file + 1)
            else:
                items.append((part.file, part.file + 1))
        return base64.b64encode(zlib.compress(msgspec.json.encode(items))).decode()

    def slices_in(self, cell: int, count: int, grain: int | None) -> Iterator[Slice]:
        """With a `grain`, for Parquet and Arrow, a row group of at most so many bytes goes whole to one cell."""
        starts = self._starts
        low, high = (starts[-1] * edge // count for edge in (cell, cell + 1))
        first = min(bisect_left(starts, low), bisect_right(starts, low) - 1)
        for number in range(first, len(self._parts)):
            part, start = self._parts[number], starts[number]
            if start >= high and cell + 1 < count:  # the last cell has the damaged files of 0 bytes at the very end
                break
            if isinstance(part, int):
                continue
            lo, hi = part.lo + max(0, low - start), min(part.hi, part.lo + high - start)
            if (lo, hi) == (part.lo, part.hi):
                yield part
            elif lo < hi and grain is not None and part == self._whole_files[part.file]:
                yield part.but(lo=lo, hi=hi, outer=(lo, hi, grain))
            elif lo < hi:
                yield part.but(lo=lo, hi=hi)

    def renumbered(self, place_of: Callable[[int], int | None], whole_files: Mapping[int, Slice]) -> "Layout":
        """For another list of files, in which `place_of` gives each one's number."""
        parts: list[Part] = []
        for part in self._parts:
            if isinstance(part, Slice) and (file := place_of(part.file)) in whole_files:
                parts.append(part.but(file=file))
            else:
                parts.append(_size_of(part))
        return Layout(parts, whole_files)

    def order(self, key: int | None, slice_bytes: int, lanes: int, even: bool) -> Order:
        """Each lane gets equally many cells. With `even`, no row group of over an eighth of its share stays whole."""
        count = lanes * max(1, round(self.size / (slice_bytes * lanes)))
        grain = self.size // lanes // (8 if even else 1)
        return Order(key=key, count=count, layout=self.text(), size=self.size, grain=grain)


def _size_of(part: Part) -> int:
    return part if isinstance(part, int) else part.hi - part.lo
