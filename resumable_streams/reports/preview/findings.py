"""What a preview has found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .course import Stretch

QUANTILES = (0.1, 0.5, 0.9, 0.99)


class SourcePreview(NamedTuple):
    """Each error is two standard errors. Places are counted in tokens, or in rows where there are none."""

    tokens: int
    """As `progress` will count them."""
    tokens_error: int
    share: float
    """Of what the model gets."""
    epochs: float
    epochs_error: float
    first_epoch_ends: float | None
    leaves: float | None
    """Where it reaches `max_epochs`."""
    lengths: Sequence[int]
    """Of its documents, at the `QUANTILES`. Empty without tokens."""
    order: str


class Piece(NamedTuple):
    text: str
    has_loss: bool


class DecodedRow(NamedTuple):
    source: str
    """Of its first document."""
    pieces: Sequence[Piece]


@dataclass(frozen=True, repr=False)
class Findings:
    tokens: int | None
    """With the padding. None if the rows have no tokens."""
    rows: int
    ends_early: bool
    """Whether the stream has less than was asked for."""
    sources: Mapping[str, SourcePreview]
    stretches: Sequence[Stretch]
    padded: float | None
    """Of all tokens. This and the next two are shares, and None without `pack`."""
    cut: float | None
    """Of the packed tokens, those in another row than their document's start."""
    dropped: float | None
    """Of the documents' tokens."""
    decoded: Sequence[DecodedRow]
    sampled: int
    """How many of the sources' rows all this is from."""
