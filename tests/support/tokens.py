"""Documents of known lengths, and a tokenizer whose ids say which document they are of."""

import numpy as np


def by_words(texts):
    """A word that is a number is that id."""
    return [[int(word) if word.isdigit() else len(word) for word in text.split()] for text in texts]


def lengths_around(mean, count, seed=0, sigma=0.8):
    return np.maximum(
        1, np.random.default_rng(seed).lognormal(np.log(mean) - sigma**2 / 2, sigma, count).round()
    ).astype(int)


def worded(mean, sigma=0.8):
    """For `write_shards`: each row's text is its id, a log-normal number of times."""

    def rows(count, start=0):
        lengths = lengths_around(mean, count, start, sigma)
        return [{"id": row, "text": " ".join([str(row)] * length)} for row, length in enumerate(lengths, start)]

    return rows


def documents(mean, count, start=0, sigma=0.8):
    lengths = lengths_around(mean, count, start, sigma)
    return [{"id": row, "input_ids": np.full(length, row)} for row, length in enumerate(lengths, start)]
