"""Which saved source each present one is."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.config import Difference
from ..sources.files.corpus import Corpus
from ..storage.settings import Shard
from .sources import PlacedSource, SavedSource


class Claim(NamedTuple):
    """The files that a present source has from one saved source."""

    saved: SavedSource
    present: Corpus
    places: list[int | None]
    """For each saved file, its number in the present list."""


@dataclass(eq=False)
class Match:
    source: PlacedSource
    saved: SavedSource | None = None
    """The saved source that this one is."""
    earlier: list[Shard] | None = None
    """That one's files, named from this one's root, if they are known."""
    edits: list[Difference] = field(default_factory=list)
    """For a pinned stage: what differs below it and moves no row, such as appended files."""
    claims: list[Claim] = field(default_factory=list)
    """The first is from `saved`. Files that have moved here from other sources give the others."""
    twin: PlacedSource | None = None
    """A source, saved or present, that fits as well as the one chosen. Only their places have decided between them."""

    @property
    def predecessor(self) -> SavedSource | None:
        """The saved source that this one is, or else one that it has files from."""
        return self.saved or next((each.saved for each in self.claims if not each.saved.is_part), None)

    @property
    def kept_places(self) -> list[int | None]:
        """For each of the `earlier` files, its number in the present list."""
        return self.source.corpus.files.places(self.earlier or []) if self.source.corpus else []


@dataclass
class Matching:
    saved: list[SavedSource]
    matches: list[Match]
    """One for each present source."""

    @property
    def in_plan(self) -> list[SavedSource]:
        return [each for each in self.saved if not each.absent]

    def match_of(self, saved: SavedSource) -> Match | None:
        return next((match for match in self.matches if match.saved is saved), None)

    def claims_on(self, saved: SavedSource) -> list[tuple[Match, Claim]]:
        return [(match, claim) for match in self.matches for claim in match.claims if claim.saved is saved]
