"""Whether `tokenize` gives each tokenizer's ids: on 100 MB of real text, on hard strings and on every character."""

import os
from itertools import islice

import numpy as np
from tokenizers import Tokenizer

import resumable_streams as rs
from resumable_streams.stages.tokenize import accelerator
from tests.support.data import load
from tests.support.hard_strings import every_character, hard_strings

from . import real_text
from .tokenizers_used import LLAMAS, ON_THE_HUB, tokenizer_named

DOCUMENTS = int(os.environ.get("DOCUMENTS", 38_000))


def differing(tokenizer, texts):
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    stream = rs.resumable([{"text": text} for text in texts]).tokenize(tokenizer, add_special_tokens=False)
    for _ in islice(stream, 2000):  # these begin the engine's load
        accelerator.finish_loading()
    rows, count = iter(stream), 0
    for start in range(0, len(texts), 1000):
        own = backend.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
        count += sum(not np.array_equal(each.ids, row["input_ids"]) for each, row in zip(own, rows))
    return count, "by fastokens" in stream.explain()


def run():
    real = [row["text"] for row in islice(rs.resumable(load(real_text.files())).shuffle(0), DOCUMENTS)]
    tokenizers = {name: tokenizer_named(name) for name in [*ON_THE_HUB, *LLAMAS]}
    tokenizers["SmolLM2, as its file has it"] = Tokenizer.from_pretrained(ON_THE_HUB["SmolLM2"])
    for name, tokenizer in tokenizers.items():
        added = getattr(tokenizer, "backend_tokenizer", tokenizer).get_added_tokens_decoder().values()
        hard = hard_strings(30_000, [token.content for token in added][:8], longest_run=20_000) + every_character()
        count, uses_engine = differing(tokenizer, [*real, *hard, "".join(real[:1000])])
        yield {
            "tokenizer": name,
            "by the engine": "yes" if uses_engine else "no",
            "MB of real text": sum(len(text.encode()) for text in real) / 1e6,
            "hard strings": len(hard),
            "texts with other ids": count,
        }
