"""Making documents of the rows that `pack` is given."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...core.block import MAPPINGS, Row
from ...core.lane import Lane
from ...formats.values import MisfitError
from ...ledger.origins import Divided, Origin, Part, is_one_row, recorded_row
from ...ledger.route import route_named
from ...ledger.slices import SliceId
from ...ledger.tokens import UsedTokens
from ..bad_rows import UnusableRowError
from ..marks import (
    ATTENTION_MASK,
    IGNORED_LABEL,
    LABELS,
    LOSS_MASKS,
    MARKS,
    Array,
    as_array,
    labels_of,
    mark_in,
    numbers_along,
)
from .packing import Packing

_MOST_BLANKS = 2  # SentencePiece makes two tokens of a line break
_MARKING, _INT64 = MARKS | {ATTENTION_MASK}, np.dtype(np.int64)


class Document(NamedTuple):
    """Arrays of one length."""

    tokens: Array
    labels: Array
    """The same object as `tokens`, if the row has no marks."""
    others: Mapping[str, Array]
    """The columns of `Packing.columns`, but for the labels."""


class Fragment:
    """All or part of a document. The end token follows it as a document of its own, so that nothing is copied."""

    __slots__ = ("document", "end", "start", "stop", "whole")

    def __init__(self, document: Document, end: Document | None, whole: Divided, start: int, stop: int) -> None:
        self.document, self.end, self.whole, self.start, self.stop = document, end, whole, start, stop

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> "Fragment":
        start, stop, _ = part.indices(self.stop - self.start)
        return Fragment(self.document, self.end, self.whole, self.start + start, self.start + stop)

    def __iter__(self) -> Any:
        """As the origins of a block of tokens, a fragment has one origin for all of them."""
        return iter([Part(self.whole, len(self), self.start)] if len(self) else [])

    @property
    def has_loss(self) -> bool:
        """Its first token never has, since nothing of its document comes before it in the row."""
        tokens, labels, _ = self.document
        if labels is tokens or self.stop - self.start < 2:
            return self.stop - self.start > 1
        if self.end and self.stop > len(tokens) and self.end.labels[0] != IGNORED_LABEL:
            return True
        return bool((labels[self.start + 1 : self.stop] != IGNORED_LABEL).any())


def documents_of(packing: Packing, rows: Sequence[Row]) -> list[Document]:
    """Raises MisfitError for a row that cannot be packed."""
    return [_document(packing, row if isinstance(row, MAPPINGS) else {packing.column: row}) for row in rows]


def _document(packing: Packing, row: Mapping[str, object]) -> Document:
    tokens = _tokens(row, packing.column)
    if _MARKING.isdisjoint(row) and not packing.columns:
        return Document(tokens, tokens, {})
    strict = packing.rules >= 3  # a run of format 2 has passed over whatever did not fit
    lists = [name for name in LOSS_MASKS if type(row.get(name)) is list]
    row = {**row, **{name: array for name in lists if (array := as_array(row[name])).shape == tokens.shape}}
    labels = labels_of(row, tokens, strict=strict or LABELS in packing.columns)
    others = {name: _along(packing, row, name, len(tokens)) for name in packing.columns if name != LABELS}
    for name in LOSS_MASKS if strict else ():
        if name not in others and (mask := mark_in(row, name, len(tokens), strict=True)) is not None:
            _refuse_fractions(name, mask)
    is_real = mark_in(row, ATTENTION_MASK, len(tokens), strict=strict)
    if is_real is None or is_real.all():
        return Document(tokens, labels, others)
    is_real = is_real != 0
    if not strict:
        return Document(tokens, np.where(is_real, labels, IGNORED_LABEL), others)
    return Document(tokens[is_real], labels[is_real], {name: values[is_real] for name, values in others.items()})


def _tokens(row: Mapping[str, object], column: str) -> Array:
    if column not in row:
        raise UnusableRowError(None, f"pack needs the column {column!r}, and the row has {list(row)}. Tokenize first")
    if type(given := row[column]) is np.ndarray and given.dtype is _INT64 and given.ndim == 1:
        return given
    tokens = as_array(given)
    if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
        if tokens.ndim == 0 and tokens.dtype.kind in "iu":
            raise UnusableRowError(column, "this row is a single token. Reshape a flat file of tokens into rows")
        kind = MisfitError if row[column] is None else UnusableRowError
        raise kind(column, f"pack needs a flat list of token ids, and this is {row[column]!r:.60}")
    return tokens.astype(np.int64, copy=False)


def _along(packing: Packing, row: Mapping[str, object], name: str, size: int) -> Array:
    """int64, or float32 if its padding value is a float. The type must not depend on a row's values."""
    if row.get(name) is None and (name in LOSS_MASKS or name == ATTENTION_MASK):
        values: Array = np.ones(size)  # a plain source in a mix with masked ones
    else:
        values = numbers_along(row, name, size)
    if isinstance(packing.columns[name], float):
        return values.astype(np.float32, copy=False)
    _refuse_fractions(name, values)
    return values.astype(np.int64, copy=False)


def _refuse_fractions(name: str, values: Array) -> None:
    if values.dtype.kind == "f" and (values % 1).any():
        raise UnusableRowError(name, f"these are fractions, which pack keeps only with columns={{{name!r}: 0.0}}")


class Fragmenter:
    """Finds what one lane has to pack of each document."""

    def __init__(self, packing: Packing, lane: Lane) -> None:
        self._packing = packing
        self._used = {
            (SliceId(route_named(name), span, number), row): used
            for name, assignment in lane.carryover.assignments.items()
            for span, number, slice_ in assignment.listed()
            for row, used in slice_.tokens
        }

    def fragments(self, document: Document, origin: Origin) -> tuple[list[Fragment], int]:
        """The document with its end token, and how many of its tokens are dropped.

        That is one fragment, which may be empty. After a change it is the parts that the model has not had.
        """
        packing, token, end = self._packing, self._packing.end_token(origin), None
        size = len(tokens := document.tokens)
        if token is not None and (packing.rules < 3 or not _ends_with(tokens, token, packing.tokens_below.blanks)):
            is_plain = document.labels is tokens and not document.others
            end, size = _plain_end(token) if is_plain else _end_of(packing, document, token), size + 1
        kept = size
        if size > packing.length and packing.overflow != "split":
            kept = packing.length if packing.overflow == "truncate" else 0
        whole = Divided(origin, kept, is_document=True)
        if not (self._used and (used := self._used_of(origin))):
            return [Fragment(document, end, whole, 0, kept)], size - kept
        rest = [Fragment(document, end, whole, start, stop) for start, stop in used.rest(kept) or [(0, 0)]]
        whole.left = sum(map(len, rest))
        return rest, 0

    def nothing(self, document: Document, origin: Origin) -> list[Fragment]:
        """For a document that is excluded."""
        return [Fragment(document, None, Divided(origin, 0, is_document=True), 0, 0)]

    def _used_of(self, origin: Origin) -> UsedTokens | None:
        place, row = recorded_row(origin)
        return self._used.get((place.slice_id, place.first + row)) if is_one_row(origin) else None


def _ends_with(tokens: Array, end: int, blanks: frozenset[int]) -> bool:
    if not blanks:
        return len(tokens) > 0 and tokens.item(-1) == end
    for token in reversed(tokens[-1 - _MOST_BLANKS :].tolist()):
        if token == end or token not in blanks:
            return bool(token == end)
    return False


@cache
def _plain_end(token: int) -> Document:
    return Document(tokens := np.array([token], np.int64), tokens, {})


def _end_of(packing: Packing, document: Document, token: int) -> Document:
    """A document's end is learned if its last token is. The other columns repeat their last value."""
    tokens, labels, others = document
    is_learned = labels is tokens or (len(labels) and labels[-1] != IGNORED_LABEL)
    lasts = {
        name: values[-1:] if len(values) else np.array([packing.columns[name]], values.dtype)
        for name, values in others.items()
    }
    return Document(_plain_end(token).tokens, _plain_end(token if is_learned else IGNORED_LABEL).tokens, lasts)
