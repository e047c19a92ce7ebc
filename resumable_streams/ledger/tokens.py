"""Which tokens of a partly used document the model has had."""

from collections.abc import Mapping
from typing import NamedTuple

Range = tuple[int, int]


class UsedTokens(NamedTuple):
    """Of a document of 100 tokens, the model has had the first 30:

    >>> UsedTokens(100, ((0, 10),)).union(UsedTokens(100, ((10, 30),))).rest(100)
    [(30, 100)]
    """

    size: int
    """The document's length. One of another length starts again. 0 stands for any, as a random map may give."""
    ranges: tuple[Range, ...]

    def union(self, other: "UsedTokens") -> "UsedTokens":
        if self.size and other.size and self.size != other.size:
            return other
        ranges: list[Range] = []
        for start, stop in sorted(self.ranges + other.ranges):
            if ranges and start <= ranges[-1][1]:
                ranges[-1] = (ranges[-1][0], max(stop, ranges[-1][1]))
            else:
                ranges.append((start, stop))
        return UsedTokens(other.size or self.size, tuple(ranges))

    def rest(self, size: int) -> list[Range]:
        """What is left of the document, which now has `size` tokens."""
        used = self.ranges if self.size in (0, size) else ()
        gaps = zip([0, *(stop for _, stop in used)], [*(start for start, _ in used), size])
        return [(start, min(stop, size)) for start, stop in gaps if start < min(stop, size)]

    def text(self) -> str:
        """Such as `100:0-30,64-96`."""
        return f"{self.size}:" + ",".join(f"{start}-{stop}" for start, stop in self.ranges)

    @classmethod
    def parse(cls, text: str) -> "UsedTokens":
        size, ranges = text.split(":")
        edges = (each.split("-") for each in ranges.split(","))
        return cls(int(size), tuple((int(start), int(stop)) for start, stop in edges))


ByRow = Mapping[int, UsedTokens]
"""By the rows' numbers in their slice."""
NO_TOKENS: ByRow = {}


def together(earlier: ByRow, later: ByRow) -> ByRow:
    if not (earlier and later):
        return earlier or later
    return {**earlier, **{row: earlier[row].union(used) if row in earlier else used for row, used in later.items()}}
