"""Writing conversations, and reading what a mask covers."""

from itertools import groupby


def question(words):
    return {"role": "user", "content": words}


def answer(words, **more):
    return {"role": "assistant", "content": words, **more}


def conversations(count, start=0):
    """For `write_shards`."""
    return [{"messages": [question(f"{row} + 1?"), answer(f"It is {row + 1}.")]} for row in range(start, start + count)]


def learned_texts(tokenizer, ids, mask):
    """The text of each run of tokens that the mask covers."""
    runs = groupby(zip(map(int, ids), map(bool, mask)), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_learned, run in runs if is_learned]
