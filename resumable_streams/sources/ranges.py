"""Sets of a file's rows, as rising ranges of offsets that do not touch."""

import sys
from collections.abc import Iterable, Sequence

Ranges = Sequence[range]
END = sys.maxsize
"""Beyond any offset."""


def union(ranges: Iterable[range]) -> Ranges:
    """
    >>> union([range(4, 6), range(0, 2), range(2, 3)])
    [range(0, 3), range(4, 6)]
    """
    found: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        if found and each.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, each.stop))
        else:
            found.append(each)
    return found


def complement(ranges: Ranges) -> Ranges:
    return union(map(range, [0, *(each.stop for each in ranges)], [*(each.start for each in ranges), END]))


def intersection(*sets: Ranges) -> Ranges:
    return complement(union(each for ranges in sets for each in complement(ranges)))
