"""Packing documents into rows of a fixed number of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np

from ..core.block import Block, Row, resume
from ..core.cursor import Cursor
from ..core.description import Settings
from ..core.lane import Lane
from ..core.node import Stage
from ..core.origins import Divided, Origin, Part
from ..core.position import START, Position, StageAnchor, at
from ..errors import ResumableError

IGNORED_LABEL = -100


class _Tokens:
    """The origins of a block of tokens. A slice of it gives one origin for all of its tokens."""

    def __init__(self, document: Divided, tokens: range) -> None:
        self._document, self._tokens = document, tokens

    def __getitem__(self, part: slice) -> "_Tokens":
        return _Tokens(self._document, self._tokens[part])

    def __iter__(self) -> Iterator[Origin]:
        if self._tokens:
            yield Part(self._document, len(self._tokens))


@dataclass(frozen=True, kw_only=True, eq=False)
class Pack(Stage):
    """Its blocks are documents, so a position's "skip" counts tokens."""

    kind: ClassVar[str] = "pack"

    size: int
    column: str
    eos_token_id: int | None
    labels: bool
    position_ids: bool

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = cast(StageAnchor | None, position["at"])
        parent = self.parent.cursor(lane, anchor["parent"] if anchor else START)
        return self._rows(Cursor(resume(self._documents(parent, lane), position, lane), position))

    def _documents(self, parent: Cursor, lane: Lane) -> Iterator[Block]:
        while parent.ready():
            start = StageAnchor(parent=parent.position())
            (row,), (origin,) = parent.take(1)
            tokens, end = self._tokens(row), StageAnchor(parent=parent.position())
            if not len(tokens):
                lane.tally.dropped([origin])
            origins = _Tokens(Divided(origin, len(tokens)), range(len(tokens)))
            yield Block(tokens, origins, {"at": start, "of": [1, len(tokens)]}, at(end))

    def _tokens(self, row: Row) -> Any:
        if self.column not in row:
            raise ResumableError(f"pack needs the column {self.column!r}, and the row has {list(row)}. Tokenize first.")
        tokens = np.asarray(row[self.column])
        if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
            raise ResumableError(
                f"pack needs a flat list of token ids in {self.column!r}, and got {str(row[self.column])[:60]}."
            )
        tokens = tokens.astype(np.int64, copy=False)
        return tokens if self.eos_token_id is None else np.append(tokens, self.eos_token_id)

    def _rows(self, tokens: Cursor) -> Iterator[Block]:
        while True:
            start, parts, missing = tokens.position(), [], self.size
            origins: list[Origin] = []
            while missing and tokens.ready():
                parts.append(part := tokens.look(missing))
                origins += tokens.look_at_origins(len(part))
                tokens.advance(len(part))
                missing -= len(part)
            if missing:
                yield Block([], [], start, tokens.position())
                return
            yield Block([self._row(parts)], [origins], start, tokens.position())

    def _row(self, parts: list[Any]) -> Row:
        row = {self.column: np.concatenate(parts)}
        if self.labels or self.position_ids:
            lengths = np.array([len(part) for part in parts])
            starts = np.cumsum(lengths) - lengths
            if self.labels:  # no document is predicted from the one before it
                row["labels"] = row[self.column].copy()
                row["labels"][starts] = IGNORED_LABEL
            if self.position_ids:
                row["position_ids"] = np.arange(self.size) - np.repeat(starts, lengths)
        return row

    def arguments(self) -> Settings:
        return {"length": self.size, "column": self.column, "eos_token_id": self.eos_token_id}

    def explain(self, lanes: int) -> str | None:
        return "pack: a resume enters the document in hand at its next token"
