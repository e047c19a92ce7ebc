"""The roles in which the ledger and a change know a node: divisible, a source, or pinned."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

from ..core.block import Row
from ..core.lane import Lane
from ..core.node import Node, nodes_in
from ..core.position import Position
from ..core.progress import Reached
from ..core.sample import Budget, Sample
from ..core.walk import walk
from ..formats.base import Reader
from ..ledger.assignments import Assignment
from ..ledger.origins import Address
from ..ledger.slices import Slice, SliceId
from ..ledger.turns import Hand
from ..ledger.unmet import Unmet
from .config import ALL_ROWS, Rows, SourceConfig
from .exclusions import Exclusions
from .fetching import Fetcher
from .files.corpus import Corpus
from .files.file_list import FileList
from .files.span_reader import SpanAnchor

NOT_SHUFFLED = "is NOT shuffled, so the model gets the stored order"
LEAK = "That would leak a hold-out set, so no allow= permits it."


class Rest(NamedTuple):
    """What one lane has not read of a pass."""

    slices: list[tuple[SliceId, Slice]]
    """One that is open begins at the lane's position."""
    hands: list[Hand]
    """The turns of which it has not begun any slice."""


class UnreadPass(NamedTuple):
    """What the whole job has not read of a pass that is under way."""

    slices: Sequence[Slice]
    hands: Sequence[Hand]
    unmet: Unmet


@dataclass(frozen=True, kw_only=True, eq=False)
class Divisible(Node):
    """A node whose rows the ledger records, and a change divides among the lanes.

    Every source is one. So is a stage that fixes its rows by their numbers, together with all that is below it.
    """

    def own_assignment(self, lane: Lane) -> Assignment:
        """What the lane reads in this pass, unless a change has given it something else."""
        raise NotImplementedError

    def unread(self, lane: Lane, position: Position, begun: Mapping[int, int]) -> Rest:
        """What the lane has after `position`. `begun` has, by span, the number of the last slice in its ledger."""
        raise NotImplementedError

    def assignment(self, lane: Lane) -> Assignment:
        return lane.assignment or self.own_assignment(lane)

    def spans(self, lane: Lane) -> list[list[Slice]]:
        return self.assignment(lane).slices(self.whole_file)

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

    @property
    def slice_bytes(self) -> int:
        """The size of the slices of its shuffle, or 0 if it has none."""
        return 0

    def can_cut(self, slice_: Slice) -> bool:
        """Whether a lane can read the end of the slice without its beginning."""
        return False

    def arranged(self, slices: list[Slice], order: int | None) -> list[Slice]:
        """Unread slices, in the order in which to read them after a change. `order` is the key of its shuffle."""
        return slices


@dataclass(frozen=True, kw_only=True, eq=False)
class Source(Divisible):
    """A node without parents: files, or map-style data."""

    config: SourceConfig
    exclusions: Exclusions = field(default_factory=Exclusions, repr=False)

    @cached_property
    def has_exclusions(self) -> bool:
        return bool(self.exclusions)

    @property
    def depends_on_values(self) -> bool:
        return False

    @property
    def is_shuffled(self) -> bool:
        return self.config.is_shuffled

    @property
    def selected_rows(self) -> Rows:
        return self.config.rows

    @property
    def selection(self) -> str:
        return self.config.selection

    def sample(self, budget: Budget) -> Sample:
        """Rows from places that are spread evenly over it."""
        raise NotImplementedError

    def fetcher(self) -> Fetcher:
        raise NotImplementedError

    def mixing(self, lanes: int) -> str:
        """How well its order mixes, in words."""
        return "mixes fully: a permutation of all items" if self.is_shuffled else NOT_SHUFFLED

    def rows_by_use(self, passes: Sequence[UnreadPass], *, seen: bool) -> Iterator[tuple[Address, Row]]:
        """In their stored order, the rows that have been read in some pass, or else those that never have."""
        raise NotImplementedError

    def share(self, reached: Reached) -> float:
        start, stop = self.config.rows
        by_size = reached.get("read") / self.data_size if self.data_size else 1.0
        if stop is None:
            return by_size
        return max(by_size, reached.get("rows") / max(1, stop - start))

    def overlap(self, saved: "Source", manifest: Mapping[str, str]) -> float:
        """How much of the saved source's data it has, from 0 to about 1."""
        raise NotImplementedError

    def may_be(self, saved: "Source", *, is_listed: bool) -> bool:
        """Whether it can be the saved source although no data is known to be in both."""
        raise NotImplementedError

    def open_files(self, position: Position) -> list[SpanAnchor]:
        return []

    def with_files(self, files: FileList, reader: Reader) -> "Source":
        """For a saved source that has a `corpus`: one that can read it."""
        raise NotImplementedError

    def file_by_file(self, position: Position) -> Position:
        """The same place, in a form from which each open file can go on although others are gone."""
        return position


@dataclass(frozen=True, kw_only=True, eq=False)
class Pinned(Node):
    """A stage that chooses or pairs rows by their numbers. No change is allowed at or below it."""

    takes_added_files: ClassVar[bool] = False
    """Whether files may be appended below it, if the rows before them keep their order."""

    @property
    def why_pinned(self) -> str:
        """Ends the sentence "This has changed, at or before ..."."""
        raise NotImplementedError

    @property
    def selected_rows(self) -> Rows:
        return ALL_ROWS

    @property
    def selection(self) -> str:
        return str(self.selected_rows)

    @property
    def divided_source(self) -> Source | None:
        """A source below it of which the lanes divide a part among them, as usual."""
        return None

    def chooses_other_rows(self) -> bool:
        """Whether reading shows that it no longer chooses the rows that its facts record."""
        return False


def sources_in(root: Node) -> list[Source]:
    return [node for node in nodes_in(root) if isinstance(node, Source)]


def corpora_in(root: Node) -> list[Corpus]:
    return [source.corpus for source in sources_in(root) if source.corpus]


def open_files(root: Node, position: Position) -> list[SpanAnchor]:
    sources = ((node, inner) for node, inner, _, _ in walk(root, position) if isinstance(node, Source))
    return [anchor for source, inner in sources for anchor in source.open_files(inner)]
