"""What the ledger and a change need to know of a source."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..core.lane import Lane
from ..core.node import Node
from ..core.position import Position
from ..ledger.assignments import Assignment
from ..ledger.slices import Slice, SliceId
from .files.corpus import Corpus


@dataclass(frozen=True, kw_only=True, eq=False)
class Divisible(Node):
    """A node whose rows the ledger records, and a change divides among the lanes.

    Every source is one. So is a stage that fixes its rows by their numbers, together with all that is below it.
    """

    def own_assignment(self, lane: Lane) -> Assignment:
        """What the lane reads in this pass, unless a change has given it something else."""
        raise NotImplementedError

    def unread(self, lane: Lane, position: Position) -> Iterator[tuple[SliceId, Slice]]:
        """The lane's slices that have rows after `position`. One that is open begins there."""
        raise NotImplementedError

    def spans(self, lane: Lane) -> list[list[Slice]]:
        return (lane.assignment or self.own_assignment(lane)).slices(self.whole_file)

    @property
    def corpus(self) -> Corpus | None:
        """Its files, if it has any."""
        return None

    def whole_file(self, file: int) -> Slice:
        assert self.corpus
        return self.corpus.whole_files[file]

    @property
    def total(self) -> int:
        """The size of all slices of one pass, or 0 if it is not known."""
        return 0

    @property
    def is_shuffled(self) -> bool:
        return False

    @property
    def span_count(self) -> int:
        """How many spans an assignment should have."""
        return 1

    def can_cut(self, slice_: Slice) -> bool:
        """Whether a lane can read the end of the slice without its beginning."""
        return False

    def arranged(self, slices: list[Slice], order: int | None) -> list[Slice]:
        """Unread slices, in the order in which to read them after a change. `order` is the key of its shuffle."""
        return slices
