"""The engine: a library that gives a tokenizer's ids many times as fast. Only this file knows which one it is."""

import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from itertools import pairwise

import msgspec
import numpy as np
import numpy.typing as npt

NAME = "fastokens"
Tokens = npt.NDArray[np.int64]
Engine = Callable[[list[str]], list[Tokens]]
"""Gives each text's ids, without special tokens around them."""

MISREAD = "'\u017f"
"""It does not take the long s for the s of a contraction. A text that has this goes to the original."""


@cache
def is_installed() -> bool:
    return find_spec(NAME) is not None


def prepare() -> None:
    """Before a load. Each worker would start a thread for each core, and one thread already outruns a lane."""
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")


def load(tokenizer_file: str, splits_special_tokens: bool) -> Engine:
    """This takes up to a few seconds, in which other threads can run."""
    import fastokens

    parts = msgspec.json.decode(tokenizer_file, type=dict[str, msgspec.Raw])
    unused = dict.fromkeys(("post_processor", "decoder", "padding", "truncation"))
    tokenizer = fastokens.Tokenizer.from_json_str(msgspec.json.encode(parts | unused).decode())

    def encode(texts: list[str]) -> list[Tokens]:
        ids, offsets = tokenizer.encode_batch_flat(texts, False, splits_special_tokens)
        flat, edges = np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<u8").tolist()
        # Copies, or a row that a filter keeps would hold its whole batch in memory.
        return [flat[start:stop].astype(np.int64) for start, stop in pairwise(edges)]

    return encode
