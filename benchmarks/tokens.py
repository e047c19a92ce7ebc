"""Shuffle, the gpt2 tokenizer and pack together, beside the tokenizer alone on texts that are in memory."""

from transformers import AutoTokenizer

import resumable_streams as rs
from tests.support.data import load

from .harness import drain, shards, side_by_side


def run():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**9)
    dataset = load(shards("jsonl", 1500, count=4))
    texts = [row["text"] for row in dataset]

    def tokenize(batch):
        return {"input_ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]}

    def alone():
        return sum(
            len(ids)
            for at in range(0, len(texts), 1000)
            for ids in tokenize({"text": texts[at : at + 1000]})["input_ids"]
        )

    stream = rs.resumable(dataset.shuffle(seed=0, buffer_size=2000).map(tokenize, batched=True)).pack(2048)
    count, times = alone(), side_by_side({"alone": alone, "ours": lambda: drain(stream)})
    yield {
        "tokenizer alone, M tokens/s": count / times["alone"] / 1e6,
        "shuffle, tokenizer and pack": count / times["ours"] / 1e6,
        "share": f"{times['alone'] / times['ours']:.0%}",
    }
