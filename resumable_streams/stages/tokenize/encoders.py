"""The tokenizers that `stream.tokenize` takes, behind one interface."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from ...errors import ResumableError, logger
from ..map import name_of

Ids = Sequence[int]
Span = tuple[int, int]
"""The start and the stop of some characters, or of some tokens."""

_SAMPLED_TOKENS = 2048
_UNSET = tuple(map(msgspec.Raw, (b"null", b"false", b'""')))
# Tokenizers with one vocabulary can differ in how they normalize and split text, and this shows most such differences.
_PROBE = (
    "The QUICK brown fox's 1234567.89 naïve cafe\u0301s aren't \ufb01ne!\n\n\tdef f(x_1):  return [x_1] ** 2  \r\n"
    "Größe, Привет, 你好世界, こんにちは, \U0001f600 <s></s><|endoftext|>"
)

_last_defined: list[object] = []


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around a text: `([101], [102])` for BERT."""

    before: list[int]
    after: list[int]


class _TokenizerFile(msgspec.Struct):
    model: dict[str, msgspec.Raw]
    """The vocabulary and the merges are hashed as they are written, since parsing them takes as long as a resume."""
    added_tokens: object = None
    normalizer: object = None
    pre_tokenizer: object = None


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
            ids, again = (self.ids_of(_PROBE, add_special_tokens) for _ in range(2))
        except Exception as error:
            if self.definition is None:
                logger.warning("A change of %s may go unnoticed, as it fails on a test text: %r", self.name, error)
            return None
        if ids != again:  # a function has no settings to look at
            raise _samples(self.name, "its dropout or sampling")
        return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([ids, sorted(self._vocabulary().items())]))


class _SlowTokenizer(Encoder):
    """A tokenizer of transformers that is written in Python."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        if (getattr(tokenizer, "sp_model_kwargs", None) or {}).get("enable_sampling"):
            raise _samples(self.name, "enable_sampling in sp_model_kwargs")

    def __call__(self, texts: list[str], add_special_tokens: bool) -> Sequence[Ids]:
        options = {"padding": False, "truncation": False, "return_attention_mask": False, "verbose": False}
        ids: Sequence[Ids] = self._tokenizer(texts, add_special_tokens=add_special_tokens, **options)["input_ids"]
        return ids

    @cached_property
    def frame(self) -> Frame:
        """Found with an empty text and a short one, since the unknown token can be the same as the special ones."""
        added, bare, framed = self.ids_of("", True), self.ids_of("a"), self.ids_of("a", True)
        for count in range(len(added) + 1):
            if framed == [*added[:count], *bare, *added[count:]]:
                return Frame(added[:count], added[count:])
        return Frame(added, [])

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
        return {number: tokens.get(number) for number in _sampled_ids(len(tokens), added)}


class _FastTokenizer(Encoder):
    """A `tokenizers.Tokenizer`, or a tokenizer of transformers that has one."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        backend = self._given = self._tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._splits_special_tokens = getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)
        for setting in ("dropout", "alpha"):  # of BPE, and of Unigram
            if getattr(backend.model, setting, None):
                raise _samples(self.name, f"its model's {setting}")

    def _backend(self) -> Any:
        """Without padding and truncation. A tokenizer's file can set them, and so does any other call of it."""
        backend = self._tokenizer
        if backend.padding or backend.truncation or backend.encode_special_tokens != self._splits_special_tokens:
            backend = self._tokenizer = copy.deepcopy(backend)
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = self._splits_special_tokens
        return backend

    def __call__(self, texts: list[str], add_special_tokens: bool) -> Sequence[Ids]:
        return [each.ids for each in self._backend().encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def ids_of(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # A batch would start the tokenizer's threads, and workers that are forked after that get none.
        return list(self._backend().encode(text, add_special_tokens=add_special_tokens).ids)

    def with_spans(self, texts: list[str], spans: list[list[Span]]) -> list[tuple[Ids, list[Span]]]:
        found: list[tuple[Ids, list[Span]]] = []
        for encoding, own in zip(self._backend().encode_batch(texts, add_special_tokens=False), spans):
            starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            tokens = [(int(stops.searchsorted(start, "right")), int(starts.searchsorted(stop))) for start, stop in own]
            found.append((encoding.ids, tokens))
        return found

    @cached_property
    def frame(self) -> Frame:
        backend = self._backend()
        framed = backend.encode(backend.id_to_token(0) or "a")  # any other text may be outside a small vocabulary
        own = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        return Frame(framed.ids[: own[0]], framed.ids[own[-1] + 1 :]) if own else Frame(framed.ids, [])

    @cached_property
    def definition(self) -> str:
        """Hundreds of sources may share a tokenizer, so this is kept while a cheap look shows no edit."""
        backend = self._given
        rules = [each and each.__getstate__() for each in (backend.normalizer, backend.pre_tokenizer)]
        look = (backend.get_vocab_size(), rules, str(backend.get_added_tokens_decoder()), self._splits_special_tokens)
        if not _last_defined or _last_defined[0] is not backend or _last_defined[1] != look:
            _last_defined[:] = (backend, look, self._whole_definition())
        return str(_last_defined[2])

    def _whole_definition(self) -> str:
        """Without the decoder, padding and truncation, which change no id here. `digest` covers the post-processor."""
        file = msgspec.json.decode(self._tokenizer.to_str(), type=_TokenizerFile)
        model = {name: value for name, value in file.model.items() if value not in _UNSET}
        rules = _without_unset([file.added_tokens, file.normalizer, file.pre_tokenizer, self._splits_special_tokens])
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode([model, rules], order="sorted"))

    def _vocabulary(self) -> Mapping[int, str | None]:
        backend = self._tokenizer
        ids = _sampled_ids(backend.get_vocab_size(), backend.get_added_tokens_decoder())
        return {number: backend.id_to_token(number) for number in ids}


def _without_unset(value: object) -> object:
    """A later release of `tokenizers` may write a new setting, which is off."""
    if isinstance(value, dict):
        return {name: _without_unset(each) for name, each in value.items() if each and name != "trim_offsets"}
    return list(map(_without_unset, value)) if isinstance(value, list) else value


def _samples(name: str, setting: str) -> ResumableError:
    return ResumableError(
        f"{name} gives other ids for the same text each time, so no resume could be exact. Turn {setting} off, or "
        "call it in stream.map with the global random generators."
    )


def _sampled_ids(size: int, added: Iterable[int]) -> set[int]:
    return {*range(size - 1, -1, -max(1, size // _SAMPLED_TOKENS)), *added}


def _shared_length(one: Ids, other: Ids) -> int:
    return next((index for index, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


def encoder_for(tokenizer: object) -> Encoder:
    if hasattr(getattr(tokenizer, "backend_tokenizer", tokenizer), "encode_batch_fast"):
        return _FastTokenizer(tokenizer)
    if not callable(tokenizer):
        raise TypeError(
            "tokenize takes a tokenizer of transformers or tokenizers (0.20 or later), or a function from a list of "
            f"strings to lists of ids. Got a {type(tokenizer).__name__}."
        )
    return _SlowTokenizer(tokenizer) if hasattr(tokenizer, "get_vocab") else Encoder(tokenizer)
