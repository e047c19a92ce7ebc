"""`stream.tokenize`. It works row by row, so its positions are its parent's and a resume tokenizes no used row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import ClassVar

import numpy as np

from ...core.block import Block, Row
from ...core.counters import TOKENIZED
from ...core.cursor import Cursor
from ...core.description import Settings
from ...core.lane import Lane
from ...core.node import Node
from ...core.origins import Counted
from ...core.position import START, Position
from ...errors import ResumableError
from ...formats.values import MisfitError
from ..convert import Convert
from .encoders import Encoder, Ids

TOKENS = "input_ids"
_MOST_CHARACTERS = 1 << 18  # in a batch
_MOST_ROWS = 4096


@dataclass(frozen=True)
class Encoding:
    encoder: Encoder
    column: str

    def __call__(self, rows: list[Row]) -> list[Row]:
        texts = list(map(self._text_of, rows))
        try:
            results = self.encoder(texts)
        except (TypeError, UnicodeError):
            self._check_unicode(texts)
            raise
        if len(results) != len(texts):
            raise ResumableError(f"{self.encoder.name} gave {len(results):,} lists of ids for {len(texts):,} texts.")
        others = [{name: value for name, value in row.items() if name != self.column} for row in rows]
        return [{**row, TOKENS: self._array(ids)} for row, ids in zip(others, results)]

    def _text_of(self, row: Row) -> str:
        if not isinstance(row, Mapping) or self.column not in row:
            found = f"has only {list(row)}" if isinstance(row, Mapping) else f"is a {type(row).__name__}"
            raise ResumableError(f"tokenize needs the column {self.column!r}, and a row {found}. Pass column=.")
        if not isinstance(text := row[self.column], str):
            raise MisfitError(self.column, f"tokenize needs a string, and this is {text!r:.60}")
        return text

    def _check_unicode(self, texts: list[str]) -> None:
        try:
            "".join(texts).encode()
        except UnicodeError:
            raise MisfitError(self.column, "the text has a lone surrogate, which the tokenizer cannot take") from None

    def _array(self, ids: Ids) -> Ids:
        array = np.asarray(ids)
        if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
            raise ResumableError(f"{self.encoder.name} must give a list of ids for each text, and gave {ids!r:.60}.")
        return array.astype(np.int64, copy=False)  # type: ignore[return-value]

    def size_of(self, row: Row) -> int:
        text = row.get(self.column) if isinstance(row, Mapping) else None
        return len(text) if isinstance(text, str) else 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokenize(Convert):
    kind: ClassVar[str] = "tokenize"
    counts: ClassVar[bool] = True

    transform: Encoding

    def converted(self, blocks: Iterator[Block], lane: Lane, bad: int) -> Iterator[Block]:
        for block in super().converted(blocks, lane, bad):
            tokens = [len(row[TOKENS]) for row in block.rows]
            yield block._replace(origins=list(map(Counted, block.origins, repeat(TOKENIZED), tokens)))

    def batches(self, blocks: Iterator[Block]) -> Iterator[list[Block]]:
        """They start at one row and grow by a quarter, so that little is tokenized beyond what the first step needs."""
        cursor, count, given = Cursor(blocks, START), 1, 0
        while batch := cursor.next_blocks(count):
            yield batch
            rows = list(chain.from_iterable(block.rows for block in batch))
            given, characters = given + len(rows), sum(map(self.transform.size_of, rows))
            count = max(1, min(given // 4, _MOST_CHARACTERS * len(rows) // max(1, characters), _MOST_ROWS))

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        return Node.advance(self, lane, position, count)  # the counters need the tokens

    def arguments(self) -> Settings:
        return {"column": self.transform.column, "tokenizer": self.transform.encoder.digest}

    def explain(self, lanes: int) -> str | None:
        return "tokenize: a resume tokenizes only the rows that it is about to use"
