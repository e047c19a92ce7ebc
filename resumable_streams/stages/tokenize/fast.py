"""A tokenizer of `tokenizers` 0.x, for which the engine stands in where it can."""

import copy
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from . import engine, pieces
from .accelerator import Accelerator, Original, accelerator_for
from .definition import Definition, definition_of
from .encoders import PROBE, Encoder, Frame, Ids, Span, sampled_ids, sampling_error
from .engine import Tokens

_last_defined: list[tuple[object, object, Definition]] = []


class FastTokenizer(Encoder):
    """For a `tokenizers.Tokenizer`, or a tokenizer of transformers that has one."""

    def __init__(self, tokenizer: Any, *, allows_engine: bool) -> None:
        super().__init__(tokenizer)
        backend = self._given = self._tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._splits_special_tokens = getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)
        self._allows_engine = allows_engine
        self._accelerator: Accelerator | None = None
        for setting in ("dropout", "alpha"):  # of BPE, and of Unigram
            if getattr(backend.model, setting, None):
                raise sampling_error(self.name, f"its model's {setting}")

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
        frame = self.frame if add_special_tokens else Frame([], [])
        if self._is_tested_kind and max(map(len, texts), default=0) > 2 * pieces.PIECE:
            return [self._in_pieces(text, frame) for text in texts]
        if (found := self._by_engine(texts)) is None:
            encodings = self._backend().encode_batch_fast(texts, add_special_tokens=add_special_tokens)
            return [each.ids for each in encodings]
        if not any(frame):
            return found
        before, after = (np.array(ids, np.int64) for ids in frame)
        return [np.concatenate((before, ids, after)) for ids in found]

    def _in_pieces(self, text: str, frame: Frame) -> Tokens:
        parts = [np.array(frame.before, np.uint32)]
        for piece in pieces.pieces_of(text, self.ids_of):
            (ids,) = self._by_engine([piece]) or [
                self._backend().encode_batch_fast([piece], add_special_tokens=False)[0].ids
            ]
            parts.append(np.array(ids, np.uint32))
        return np.concatenate([*parts, np.array(frame.after, np.uint32)], dtype=np.int64)

    def _by_engine(self, texts: list[str]) -> list[Tokens] | None:
        if self._why_no_engine:
            return None
        backend = self._backend()
        key = (self.definition, len(backend.get_added_tokens_decoder()))  # tokens may be added after `tokenize`
        if self._accelerator is None or self._accelerator.key != key:
            self._accelerator = accelerator_for(key)
            vars(self).pop("_token_bytes", None)
        original = Original(self.name, self.ids_of, backend.to_str, self._splits_special_tokens)
        return self._accelerator.encode(texts, original)

    @cached_property
    def _is_tested_kind(self) -> bool:
        if not self._definition.is_tested_kind:
            return False
        return self.ids_of(PROBE, True) == [*self.frame.before, *self.ids_of(PROBE), *self.frame.after]

    @cached_property
    def _why_no_engine(self) -> str | None:
        if not self._allows_engine:
            return "engine=False"
        if not self._is_tested_kind:
            return f"{engine.NAME} has not been shown to match its kind, or its added tokens"
        return None if engine.is_installed() else f"{engine.NAME} is not installed"

    def explain(self, *, needs_spans: bool) -> str:
        reason = self._why_no_engine
        if needs_spans and self._definition.trims_offsets:
            reason = reason or f"{engine.NAME} cannot trim offsets as it does"
        return f"by {self.name} itself ({reason})" if reason else f"by {engine.NAME}, checked against {self.name}"

    def ids_of(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # A batch would start the tokenizer's threads, and workers that are forked after that get none.
        return list(self._backend().encode(text, add_special_tokens=add_special_tokens).ids)

    def with_spans(self, texts: list[str], spans: list[list[Span]]) -> list[tuple[Ids, list[Span]]]:
        if not self._definition.trims_offsets and (by_engine := self._by_engine(texts)):
            by_bytes = map(self._by_bytes, texts, by_engine, spans)
            return [each or self._by_offsets([text], [own])[0] for each, text, own in zip(by_bytes, texts, spans)]
        return self._by_offsets(texts, spans)

    def _by_offsets(self, texts: list[str], spans: list[list[Span]]) -> list[tuple[Ids, list[Span]]]:
        found: list[tuple[Ids, list[Span]]] = []
        for encoding, own in zip(self._backend().encode_batch(texts, add_special_tokens=False), spans):
            starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            found.append((encoding.ids, _tokens_touching(own, starts, stops)))
        return found

    def _by_bytes(self, text: str, ids: Tokens, spans: list[Span]) -> tuple[Ids, list[Span]] | None:
        """The engine gives no offsets, but a token has a fixed number of bytes. None if the ids are of other bytes."""
        sizes = self._token_bytes[ids]
        if sizes.sum() != len(text.encode()) or (
            self._definition.normalizes and not unicodedata.is_normalized("NFC", text)
        ):
            return None
        if not text.isascii():
            spans = [(len(text[:start].encode()), len(text[:stop].encode())) for start, stop in spans]
        stops = sizes.cumsum()
        return ids, _tokens_touching(spans, stops - sizes, stops)

    @cached_property
    def _token_bytes(self) -> Tokens:
        backend = self._backend()
        vocabulary, added = backend.get_vocab(), backend.get_added_tokens_decoder()
        sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
        sizes[list(vocabulary.values())] = list(map(len, vocabulary))  # one character stands for each byte
        sizes[list(added)] = [len(token.content.encode()) for token in added.values()]
        return sizes

    @cached_property
    def frame(self) -> Frame:
        backend = self._backend()
        framed = backend.encode(backend.id_to_token(0) or "a")  # any other text may be outside a small vocabulary
        own = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        return Frame(framed.ids[: own[0]], framed.ids[own[-1] + 1 :]) if own else Frame(framed.ids, [])

    @cached_property
    def definition(self) -> str:
        return self._definition.digest

    @cached_property
    def _definition(self) -> Definition:
        """Hundreds of sources may share a tokenizer, so this is kept while a cheap look shows no edit."""
        backend, splits = self._given, self._splits_special_tokens
        parts = (backend.normalizer, backend.pre_tokenizer, backend.post_processor)
        rules = [each and each.__getstate__() for each in parts]
        look = (backend.get_vocab_size(), rules, str(backend.get_added_tokens_decoder()), splits)
        if not _last_defined or _last_defined[0][0] is not backend or _last_defined[0][1] != look:
            _last_defined[:] = [(backend, look, definition_of(self._tokenizer.to_str(), splits))]
        return _last_defined[0][2]

    def _vocabulary(self) -> Mapping[int, str | None]:
        backend = self._tokenizer
        ids = sampled_ids(backend.get_vocab_size(), backend.get_added_tokens_decoder())
        return {number: backend.id_to_token(number) for number in ids}


def _tokens_touching(spans: list[Span], starts: Tokens, stops: Tokens) -> list[Span]:
    return [(int(stops.searchsorted(start, "right")), int(starts.searchsorted(stop))) for start, stop in spans]
