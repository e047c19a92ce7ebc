"""How many rows a node has."""

from typing import NamedTuple


class Size(NamedTuple):
    """Of one epoch. Files have `Size()` until they are measured.

    >>> Size(100, is_exact=True).selected(start=90, stop=200)
    Size(rows=10, is_exact=True, is_endless=False)
    """

    rows: float = 0
    """For a node without an end, those of one pass over its sources."""
    is_exact: bool = False
    is_endless: bool = False

    @property
    def length(self) -> int | None:
        """The number of rows, if it is certain."""
        return int(self.rows) if self.is_exact else None

    def selected(self, start: int, stop: int | None) -> "Size":
        first, last = within((0, round(self.rows)), start, stop)
        return Size((last or 0) - first, self.is_exact, self.is_endless and stop is None)


def within(outer: tuple[int, int | None], start: int, stop: int | None) -> tuple[int, int | None]:
    """The rows `start` to `stop` of the rows `outer`. Rows 2 to 5 of the rows 10 to 20 are the rows 12 to 15."""
    stops = [each for each in (outer[1], None if stop is None else outer[0] + stop) if each is not None]
    return min([outer[0] + start, *stops]), min(stops, default=None)
