"""`stream.tokenize`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, cast

import numpy as np

from ...core.block import Row
from ...core.defaults import RULES, Defaults, HasDefaults
from ...core.node import Node
from ...errors import ResumableError
from ...formats.values import MisfitError
from ..marks import as_array, without_stale_marks
from .base import TOKENS, Tokenize, TokenizeConfig, check_unicode, encoder_for, missing_column
from .encoders import Encoder, Ids


def tokenize(
    parent: Node, tokenizer: object, column: str, add_special_tokens: bool | None, engine: bool
) -> "TokenizeText":
    encoder = encoder_for(tokenizer, engine)
    if not isinstance(column, str):
        raise ValueError(f"column must be the name of a column, and is {column!r:.60}.")
    if add_special_tokens not in (None, True, False):
        raise ValueError(f"add_special_tokens must be True or False, and is {add_special_tokens!r:.60}.")
    if add_special_tokens and type(encoder) is Encoder:
        raise ValueError("add_special_tokens needs a tokenizer. A function must add its special tokens itself.")
    adds = add_special_tokens in (None, True) and any(encoder.frame)
    return TokenizeText(
        config=_config_of(encoder, column, adds, RULES),
        parents=(parent,),
        encoder=encoder,
        column=column,
        add_special_tokens=adds,
        is_default=add_special_tokens is None,
    )


def _config_of(encoder: Encoder, column: str, add_special_tokens: bool, rules: int) -> TokenizeConfig:
    if rules >= 3:
        return TokenizeConfig(column, encoder.digest(False), add_special_tokens, definition=encoder.definition)
    # Format 2 shows added tokens only in the hash.
    return TokenizeConfig(column, encoder.digest(add_special_tokens), definition=encoder.definition)


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenizeText(Tokenize, HasDefaults):
    column: str
    add_special_tokens: bool
    """False too for a tokenizer that has none to add."""
    is_default: bool
    """Whether the user left `add_special_tokens` out."""
    rules: int = RULES
    """Under rules 2, a text that begins with BOS gets a second one."""

    def convert(self, rows: list[Row]) -> list[Row]:
        texts = self._plain_texts(rows) or list(map(self._text_of, rows))
        with self.failures_as_bad_rows(self.column, self.encoder.name):
            try:
                results = self.encoder(texts, self.add_special_tokens)
            except (TypeError, UnicodeError):
                check_unicode(self.column, texts)
                raise
        if len(results) != len(texts):
            raise ResumableError(f"{self.encoder.name} gave {len(results):,} lists of ids for {len(texts):,} texts.")
        if self.add_special_tokens and self.rules >= 3:
            results = list(map(self._framed_once, results))
        return list(map(self._with_tokens, rows, results))

    def _with_tokens(self, row: Row, ids: Ids) -> Row:
        tokens, others = self.as_array(ids), {**row}
        del others[self.column]
        if (old := others.get(TOKENS)) is not None and not np.array_equal(as_array(old), tokens):
            others = without_stale_marks(others, old)
        others[TOKENS] = tokens
        return others

    def _plain_texts(self, rows: list[Row]) -> list[str] | None:
        """If all rows are dicts that have a text. That is found without a step in Python for each."""
        if set(map(type, rows)) != {dict}:
            return None
        texts: list[Any] = list(map(dict.get, rows, repeat(self.column)))
        return texts if set(map(type, texts)) == {str} else None

    def characters_of(self, rows: list[Row]) -> Iterable[int]:
        return map(len, texts) if (texts := self._plain_texts(rows)) else super().characters_of(rows)

    def _text_of(self, row: Row) -> str:
        if not isinstance(row, Mapping) or self.column not in row:
            raise missing_column("tokenize", self.column, row)
        if not isinstance(text := row[self.column], str):
            raise MisfitError(self.column, f"tokenize needs a string, and this is {text!r:.60}")
        return text

    def _framed_once(self, ids: Ids) -> Ids:
        """Without the added BOS if the text has its own, and likewise at the end."""
        before, after = self.encoder.frame
        start, stop = len(before), len(ids) - len(after)  # of the text's own tokens
        has_start = before and list(ids[start : min(stop, start + len(before))]) == before
        has_end = after and list(ids[max(start, stop - len(after)) : stop]) == after
        if not (has_start or has_end):
            return ids
        return ids[start if has_start else 0 : stop if has_end else len(ids)]

    def characters_in(self, row: Row) -> int:
        text = row.get(self.column) if isinstance(row, Mapping) else None
        return len(text) if isinstance(text, str) else 0

    def defaults(self) -> Defaults | None:
        if not any(self.encoder.frame):
            return None
        return Defaults({"add_special_tokens": self.add_special_tokens} if self.is_default else {}, self.rules)

    def defaults_of_format_2(self) -> Defaults:
        return Defaults({"add_special_tokens": False}, 2)

    def defaults_in(self, saved: Node, features: str | None) -> Defaults | None:
        config = cast(TokenizeConfig, saved.config)
        if config.chat_template:
            return None
        if config.tokenizer == self.encoder.digest(False):
            return Defaults({"add_special_tokens": config.add_special_tokens}, RULES)
        if config.tokenizer == self.encoder.digest(True):
            return Defaults({"add_special_tokens": True}, 2)
        return None

    def with_defaults(self, defaults: Defaults) -> Node:
        kept = defaults.values if self.is_default else {}
        adds = bool(kept.get("add_special_tokens", self.add_special_tokens))
        config = _config_of(self.encoder, self.column, adds, defaults.rules)
        return replace(self, config=config, add_special_tokens=adds, rules=defaults.rules)
