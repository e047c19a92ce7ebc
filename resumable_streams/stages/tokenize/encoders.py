"""The interface of the tokenizers that `stream.tokenize` takes, and those that are written in Python."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import xxhash

from ...errors import ResumableError, logger
from ..map import name_of
from .engine import Tokens

Ids = Sequence[int] | Tokens
Span = tuple[int, int]
"""The start and the stop of some characters, or of some tokens."""

_SAMPLED_TOKENS = 2048
# Tokenizers with one vocabulary can differ in how they normalize and split text, and this shows most such differences.
PROBE = (
    "The QUICK brown fox's 1234567.89 naïve cafe\u0301s aren't \ufb01ne!\n\n\tdef f(x_1):  return [x_1] ** 2  \r\n"
    "Größe, Привет, 你好世界, こんにちは, \U0001f600 <s></s><|endoftext|>"
)


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around a text: `([101], [102])` for BERT."""

    before: list[int]
    after: list[int]


class Encoder:
    """For a function from a list of strings to lists of ids."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.name = tokenizer, name_of(tokenizer)
        self.eos_token_id: int | None = getattr(tokenizer, "eos_token_id", None)
        self.pad_token_id: int | None = getattr(tokenizer, "pad_token_id", None)
        self._digests: dict[bool, str | None] = {}

    def __call__(self, texts: list[str], add_special_tokens: bool) -> Sequence[Ids]:
        ids: Sequence[Ids] | Mapping[str, Sequence[Ids]] = self._tokenizer(texts)
        return ids["input_ids"] if isinstance(ids, Mapping) else ids

    def ids_of(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(map(int, self([text], add_special_tokens)[0]))

    def text_of(self, ids: list[int]) -> str | None:
        """With the special tokens. None for a function."""
        decode = getattr(self._tokenizer, "decode", None)
        return decode and str(decode(ids, skip_special_tokens=False))

    def with_spans(self, texts: list[str], spans: list[list[Span]]) -> list[tuple[Ids, list[Span]]]:
        """Each text's ids without special tokens, and for each span of its characters the tokens that touch it."""
        found: list[tuple[Ids, list[Span]]] = []
        for text, ids, own in zip(texts, self(texts, False), spans):
            tokens = []
            for start, stop in own:
                before, through = self.ids_of(text[:start]), self.ids_of(text[:stop])
                tokens.append((_shared_length(before, ids), min(len(through), _shared_length(through, ids) + 1)))
            found.append((ids, tokens))
        return found

    @cached_property
    def frame(self) -> Frame:
        return Frame([], [])

    def _tried_frame(self) -> Frame:
        """Found with an empty text and a short one, since the unknown token can be the same as the special ones."""
        added, bare, framed = self.ids_of("", True), self.ids_of("a"), self.ids_of("a", True)
        for count in range(len(added) + 1):
            if framed == [*added[:count], *bare, *added[count:]]:
                return Frame(added[:count], added[count:])
        return Frame(added, [])

    def explain(self, *, needs_spans: bool) -> str:
        """What makes the ids."""
        return f"by {self.name} itself"

    def _vocabulary(self) -> Mapping[int, str | None]:
        """By id: the added tokens, and a sample of all. This is what states of format 2 have."""
        return {}

    @cached_property
    def definition(self) -> str | None:
        """A hash of all that decides the ids of a text."""
        return None

    def digest(self, add_special_tokens: bool) -> str | None:
        """A hash of `_vocabulary` and of the ids of one text. Unlike a tokenizer's file, those survive an upgrade."""
        if add_special_tokens not in self._digests:
            self._digests[add_special_tokens] = self._digest(add_special_tokens)
        return self._digests[add_special_tokens]

    def _digest(self, add_special_tokens: bool) -> str | None:
        try:
            ids, again = (self.ids_of(PROBE, add_special_tokens) for _ in range(2))
        except Exception as error:
            if self.definition is None:
                logger.warning("A change of %s may go unnoticed, as it fails on a test text: %r", self.name, error)
            return None
        if ids != again:  # a function has no settings to look at
            raise sampling_error(self.name, "its dropout or sampling")
        return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([ids, sorted(self._vocabulary().items())]))


class SlowTokenizer(Encoder):
    """A tokenizer of transformers that is written in Python."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        if (getattr(tokenizer, "sp_model_kwargs", None) or {}).get("enable_sampling"):
            raise sampling_error(self.name, "enable_sampling in sp_model_kwargs")

    def __call__(self, texts: list[str], add_special_tokens: bool) -> Sequence[Ids]:
        options = {"padding": False, "truncation": False, "return_attention_mask": False, "verbose": False}
        ids: Sequence[Ids] = self._tokenizer(texts, add_special_tokens=add_special_tokens, **options)["input_ids"]
        return ids

    @cached_property
    def frame(self) -> Frame:
        return self._tried_frame()

    @cached_property
    def definition(self) -> str:
        tokenizer = self._tokenizer
        parts = [sorted(tokenizer.get_vocab().items()), sorted(getattr(tokenizer, "bpe_ranks", {}).items())]
        if model := getattr(tokenizer, "sp_model", None):
            parts.append(model.serialized_model_proto())
        return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(parts))

    def _vocabulary(self) -> Mapping[int, str | None]:
        tokens = {number: token for token, number in self._tokenizer.get_vocab().items()}
        added = getattr(self._tokenizer, "added_tokens_decoder", ())
        return {number: tokens.get(number) for number in sampled_ids(len(tokens), added)}


def sampling_error(name: str, setting: str) -> ResumableError:
    return ResumableError(
        f"{name} gives other ids for the same text each time, so no resume could be exact. Turn {setting} off, or "
        "call it in stream.map with the global random generators."
    )


def sampled_ids(size: int, added: Iterable[int]) -> set[int]:
    return {*range(size - 1, -1, -max(1, size // _SAMPLED_TOKENS)), *added}


def _shared_length(one: Ids, other: Ids) -> int:
    return next((index for index, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))
