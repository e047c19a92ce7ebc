"""The tokenizers that `stream.tokenize` takes, behind one interface."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
import xxhash

from ...errors import ResumableError, logger
from ..map import name_of

Ids = Sequence[int]
_SAMPLED_TOKENS = 2048
# Tokenizers with one vocabulary can differ in how they normalize and split text, and this shows most such differences.
_PROBE = (
    "The QUICK brown fox's 1234567.89 naïve cafe\u0301s aren't \ufb01ne!\n\n\tdef f(x_1):  return [x_1] ** 2  \r\n"
    "Größe, Привет, 你好世界, こんにちは, \U0001f600 <s></s><|endoftext|>"
)


class Encoder:
    """For a function from a list of strings to lists of ids."""

    def __init__(self, tokenizer: Any, add_special_tokens: bool) -> None:
        self._tokenizer, self._add_special_tokens = tokenizer, add_special_tokens
        self.name = name_of(tokenizer)

    def __call__(self, texts: list[str]) -> Sequence[Ids]:
        ids: Sequence[Ids] | Mapping[str, Sequence[Ids]] = self._tokenizer(texts)
        return ids["input_ids"] if isinstance(ids, Mapping) else ids

    def _probe(self) -> list[int]:
        return list(map(int, self([_PROBE])[0]))

    def _vocabulary(self) -> Mapping[int, str | None]:
        """By id: the added tokens, and a sample of all. Listing a whole vocabulary takes as long as a resume."""
        return {}

    @cached_property
    def digest(self) -> str | None:
        """A hash of `_vocabulary` and of the ids of one text. Unlike a tokenizer's file, those survive an upgrade."""
        try:
            ids, again = self._probe(), self._probe()
        except Exception as error:
            logger.warning("A change of %s will go unnoticed, as it fails on a test text: %r", self.name, error)
            return None
        if ids != again:
            raise ResumableError(
                f"{self.name} gives other ids for the same text each time, so no resume could be exact. Turn its "
                "dropout or sampling off, or call it in stream.map with the global random generators."
            )
        return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([ids, sorted(self._vocabulary().items())]))


class _SlowTokenizer(Encoder):
    """A tokenizer of transformers that is written in Python."""

    def __call__(self, texts: list[str]) -> Sequence[Ids]:
        options = {"padding": False, "truncation": False, "return_attention_mask": False, "verbose": False}
        ids: Sequence[Ids] = self._tokenizer(texts, add_special_tokens=self._add_special_tokens, **options)["input_ids"]
        return ids

    def _vocabulary(self) -> Mapping[int, str | None]:
        tokens = {number: token for token, number in self._tokenizer.get_vocab().items()}
        added = getattr(self._tokenizer, "added_tokens_decoder", ())
        return {number: tokens.get(number) for number in _sampled_ids(len(tokens), added)}


class _FastTokenizer(_SlowTokenizer):
    """A `tokenizers.Tokenizer`, or a tokenizer of transformers that has one."""

    def __init__(self, tokenizer: Any, add_special_tokens: bool) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        super().__init__(backend, add_special_tokens)
        self.name = name_of(tokenizer)
        self._splits_special_tokens = getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)

    def _backend(self) -> Any:
        """Without padding and truncation. A tokenizer's file can set them, and so does any other call of it."""
        backend = self._tokenizer
        if backend.padding or backend.truncation or backend.encode_special_tokens != self._splits_special_tokens:
            backend = self._tokenizer = copy.deepcopy(backend)
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = self._splits_special_tokens
        return backend

    def __call__(self, texts: list[str]) -> Sequence[Ids]:
        encodings = self._backend().encode_batch_fast(texts, add_special_tokens=self._add_special_tokens)
        return [each.ids for each in encodings]

    def _vocabulary(self) -> Mapping[int, str | None]:
        backend = self._tokenizer
        ids = _sampled_ids(backend.get_vocab_size(), backend.get_added_tokens_decoder())
        return {number: backend.id_to_token(number) for number in ids}

    def _probe(self) -> list[int]:
        # A batch would start the tokenizer's threads, and workers that are forked after that get none.
        return list(self._backend().encode(_PROBE, add_special_tokens=self._add_special_tokens).ids)


def _sampled_ids(size: int, added: Iterable[int]) -> set[int]:
    return {*range(size - 1, -1, -max(1, size // _SAMPLED_TOKENS)), *added}


def encoder_for(tokenizer: object, add_special_tokens: bool) -> Encoder:
    kind: Callable[[object, bool], Encoder]
    if hasattr(getattr(tokenizer, "backend_tokenizer", tokenizer), "encode_batch_fast"):
        kind = _FastTokenizer
    elif not callable(tokenizer):
        raise TypeError(
            "tokenize takes a tokenizer of transformers or tokenizers (0.20 or later), or a function from a list of "
            f"strings to lists of ids. Got a {type(tokenizer).__name__}."
        )
    elif hasattr(tokenizer, "get_vocab"):
        kind = _SlowTokenizer
    elif add_special_tokens:
        raise ValueError("add_special_tokens needs a tokenizer. A function must add its special tokens itself.")
    else:
        kind = Encoder
    return kind(tokenizer, add_special_tokens)
