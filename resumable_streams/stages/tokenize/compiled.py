"""A tokenizer of `tokenizers` 1.x. That release is nearly as fast as the engine, and so runs by itself."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from .definition import definition_of
from .encoders import Encoder, Frame, Ids, sampled_ids, sampling_error


class _Model(msgspec.Struct):
    dropout: float | None = None


class _File(msgspec.Struct):
    model: _Model


class CompiledTokenizer(Encoder):
    """For a `Tokenizer` or a `CompiledTokenizer`, or a tokenizer of transformers that has one."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._tokenizer = backend.compile() if hasattr(backend, "compile") else backend
        self._splits_special_tokens = bool(getattr(tokenizer, "split_special_tokens", False))
        _, (file,) = self._tokenizer.__reduce__()  # a compiled one has no other way to its file
        if msgspec.json.decode(file, type=_File).model.dropout:
            raise sampling_error(self.name, "its model's dropout")
        self.definition = definition_of(file, self._splits_special_tokens).digest

    def __call__(self, texts: list[str], add_special_tokens: bool) -> Sequence[Ids]:
        options = {"padding": None, "truncation": None, "encode_special_tokens": self._splits_special_tokens}
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens, **options)
        return [np.from_dlpack(each.ids_dlpack).astype(np.int64, copy=False) for each in encodings]

    @cached_property
    def frame(self) -> Frame:
        return self._tried_frame()

    def _vocabulary(self) -> Mapping[int, str | None]:
        ids = sampled_ids(self._tokenizer.get_vocab_size(), self._tokenizer.added_tokens)
        return {number: self._tokenizer.id_to_token(number) for number in ids}
