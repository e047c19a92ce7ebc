"""What `tokenize` and `tokenize_chat` share.

They work row by row, so their positions are their parent's, and a resume tokenizes no used row.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, repeat
from typing import ClassVar

import numpy as np
import numpy.typing as npt

from ...core.block import Block, Row
from ...core.config import Config, Difference
from ...core.cursor import Cursor
from ...core.lane import Lane
from ...core.node import Node, Transparent, nodes_in
from ...core.position import START
from ...core.shuffling import MemoryPart
from ...errors import ResumableError
from ...formats.values import MisfitError, is_about_the_value
from ...ledger.counters import TOKENIZED
from ...ledger.origins import Counted
from ..bad_rows import UnusableRowError
from ..convert import RowByRow
from .compiled import CompiledTokenizer
from .definition import are_comparable
from .encoders import Encoder, Ids, SlowTokenizer
from .fast import FastTokenizer
from .threads import let_tokenizers_see_forks

TOKENS = "input_ids"
_MOST_CHARACTERS = 1 << 18  # in a batch, unless it is one row
_MOST_ROWS = 4096
_INT64 = np.dtype(np.int64)

let_tokenizers_see_forks()


class TokenizeConfig(Config, frozen=True, tag="tokenize"):
    notes = ("definition",)
    runs_function = True

    column: str | list[str]
    tokenizer: str | None
    """A hash of a sample of its vocabulary, and of the ids of one text."""
    add_special_tokens: bool = False
    chat_template: str | None = None
    """A hash of it, for `tokenize_chat`."""
    train_on: str | None = None
    definition: str | None = None
    """A hash of all that decides its ids. Format 2 has none, and nor has a function."""

    def differences_from(self, saved: "TokenizeConfig") -> list[Difference]:
        differences = super().differences_from(saved)
        before, now = saved.definition, self.definition
        if not differences and before and now and before != now and are_comparable(before, now):
            return [Difference(f"the tokenizer of {self.name} has another vocabulary, or other merges or rules")]
        return differences

    @property
    def name(self) -> str:
        return "tokenize_chat" if self.chat_template else "tokenize"


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokenize(RowByRow):
    counts: ClassVar[bool] = True

    config: TokenizeConfig
    encoder: Encoder
    most_rows: int = _MOST_ROWS

    def characters_in(self, row: Row) -> int:
        raise NotImplementedError

    def characters_of(self, rows: list[Row]) -> Iterable[int]:
        return map(self.characters_in, rows)

    @property
    def blank_tokens(self) -> frozenset[int]:
        """Those that may follow the end token of a document, as a line break does in many chat templates."""
        return frozenset()

    def converted(self, blocks: Iterator[Block], lane: Lane, bad: int) -> Iterator[Block]:
        for block in super().converted(blocks, lane, bad):
            tokens = [len(row[TOKENS]) for row in block.rows]
            yield block._replace(origins=list(map(Counted, block.origins, repeat(TOKENIZED), tokens)))

    def batches(self, blocks: Iterator[Block]) -> Iterator[list[Block]]:
        """They start at one row and grow by a quarter, so that little is tokenized beyond what the first step needs."""
        cursor, given = Cursor(blocks, START), 0
        while batch := self._batch(cursor, max(1, min(given // 4, self.most_rows))):
            yield batch
            given += sum(len(block.rows) for block in batch)

    def _batch(self, cursor: Cursor, most_rows: int) -> list[Block]:
        batch = cursor.next_blocks(1)
        room = _MOST_CHARACTERS - sum(self.characters_in(row) for block in batch for row in block.rows)
        missing = most_rows - 1
        while batch and missing and (rows := cursor.upcoming(missing)):
            characters = list(accumulate(self.characters_of(rows)))
            if (fitting := bisect_right(characters, room)) < len(rows):
                return batch + (cursor.next_blocks(fitting) if fitting else [])
            room -= characters[-1]
            batch += cursor.next_blocks(fitting)
            missing -= fitting
        return batch

    @contextmanager
    def failures_as_bad_rows(self, column: str, what: str) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit, MisfitError):
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            if not is_about_the_value(error):
                raise
            problem = f"{what} fails on this row ({type(error).__name__}: {str(error)[:200]})"
            raise UnusableRowError(column, problem) from error

    def as_array(self, ids: Ids) -> npt.NDArray[np.int64]:
        if type(ids) is np.ndarray and ids.dtype is _INT64 and ids.ndim == 1:
            return ids
        array = np.asarray(ids)
        if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
            raise ResumableError(f"{self.encoder.name} must give a list of ids for each text, and gave {ids!r:.60}.")
        return array.astype(np.int64, copy=False)

    def within_memory(self, part: MemoryPart) -> Node:
        """Tokens take twice the memory of their text, so a batch is a small part of the source's window."""
        return replace(self, parents=(self.parent.within_memory(part),), most_rows=max(16, part.rows // 8))

    @classmethod
    def stand_in(cls, config: TokenizeConfig, parents: tuple[Node, ...]) -> Node:
        return Transparent(config=config, parents=parents)

    def explain(self, lanes: int) -> str | None:
        how = self.encoder.explain(needs_spans=bool(self.config.chat_template))
        return f"tokenize {how}: a resume tokenizes only the rows that it is about to use"


def encoder_for(tokenizer: object, engine: bool) -> Encoder:
    if engine not in (True, False):
        raise ValueError(f"engine must be True or False, and is {engine!r:.60}.")
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if hasattr(backend, "encode_batch_fast"):
        return FastTokenizer(tokenizer, allows_engine=engine)
    if type(backend).__module__ == "tokenizers" and (hasattr(backend, "compile") or hasattr(backend, "decode_stream")):
        return CompiledTokenizer(tokenizer)
    if not callable(tokenizer):
        raise TypeError(
            "tokenize takes a tokenizer of transformers or tokenizers (0.20 or later), or a function from a list of "
            f"strings to lists of ids. Got a {type(tokenizer).__name__}."
        )
    return SlowTokenizer(tokenizer) if hasattr(tokenizer, "get_vocab") else Encoder(tokenizer)


def missing_column(method: str, column: str, row: Row) -> UnusableRowError:
    found = f"has only {list(row)}" if isinstance(row, Mapping) else f"is a {type(row).__name__}"
    return UnusableRowError(None, f"{method} needs the column {column!r}, and the row {found}. column= names another")


def check_unicode(column: str, texts: list[str]) -> None:
    try:
        "".join(texts).encode()
    except UnicodeError:
        raise MisfitError(column, "the text has a lone surrogate, which the tokenizer cannot take") from None


def tokenizers_in(root: Node) -> list[Tokenize]:
    return [node for node in nodes_in(root) if isinstance(node, Tokenize)]


def tokenizer_hashes_in(root: Node) -> set[str | None]:
    """The plan may be a saved one."""
    return {node.config.tokenizer for node in nodes_in(root) if isinstance(node.config, TokenizeConfig)}
