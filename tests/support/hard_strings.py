"""Seeded strings on which two implementations of a tokenizer are most likely to differ."""

import random
import sys
import unicodedata
from collections import defaultdict
from functools import cache

_PIECES = [
    *(" ", "  ", "\t", "\n", "\r\n", "\n\n", " \n", "\x0b", "\x1c", "\x85", "\xa0", "\u180e", "\u2028", "\u3000"),
    *("'s", "'S", "'ll", "'LL", "'re", "'\u017f", "\u2019s", "'", "/", "//", ".", "...", "_", "\0", "\x7f", "\ufeff"),
    *("a", "the", "The", "THE", "camelCase", "\u212a", "\u0130", "\u01c5", "e\u0301", "\u0323\u0307", "\u212b"),
    *("1", "12", "1234", "\u0661\u0662", "\xb2", "\u2167", "\u4f60\u597d", "\u0915\u094d\u0937", "\u1100\u1161"),
    *("\U0001f468\u200d\U0001f469", "'\ufb05", "'\ufb06", "'\xdf", "'\u1e97", "'d", "'M", "'ve", "'t"),
]


@cache
def by_category():
    found = defaultdict(list)
    for character in map(chr, range(sys.maxunicode + 1)):
        found[unicodedata.category(character)].append(character)
    del found["Cs"]  # no tokenizer takes a lone surrogate
    return found


def hard_strings(count, added_tokens=(), longest_run=3000, seed=0):
    """Every class of Unicode beside every other, long runs, and added tokens whole and in part."""
    rng, classes = random.Random(seed), list(by_category().values())
    pieces = [*_PIECES, *added_tokens, *(token[:-1] for token in added_tokens)]
    strings = ["", *pieces, *(f"{edge}{piece * longest_run}{edge}" for piece in pieces for edge in ("", "x"))]
    for _ in range(count):
        parts = [rng.choice(rng.choice(classes) if rng.random() < 0.3 else pieces) for _ in range(rng.randint(1, 24))]
        strings.append("".join(part * rng.choice([1, 1, 1, 2, 5]) for part in parts))
    return strings


def every_character():
    """Also those that this Python does not know, since a later Unicode may. Of the empty planes, a few."""
    known = (character for characters in by_category().values() for character in characters)
    return [f"a{c}'s 1{c}. {c}{c}The\u0301\n{c}" for c in known if ord(c) < 0x34000 or ord(c) % 64 == 0]
