"""Which columns the stages above a reader use."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Columns:
    """A set of column names: `only` these, or else every column but the `excluded` ones.

    The second form matters because a file can have columns that nobody knows of yet.
    """

    only: frozenset[str] | None = None
    excluded: frozenset[str] = frozenset()

    def __contains__(self, name: str) -> bool:
        return name not in self.excluded if self.only is None else name in self.only

    def plus(self, names: Iterable[str]) -> "Columns":
        if self.only is None:
            return Columns(excluded=self.excluded.difference(names))
        return Columns(only=self.only.union(names))

    def within(self, other: "Columns") -> "Columns":
        """The columns that are in both."""
        if other.only is None:
            return self.minus(other.excluded)
        return Columns(only=frozenset(name for name in other.only if name in self))

    def minus(self, names: Iterable[str]) -> "Columns":
        if self.only is None:
            return Columns(excluded=self.excluded.union(names))
        return Columns(only=self.only.difference(names))


ALL_COLUMNS = Columns()
