"""Cutting a very long text into pieces whose ids together are its own. A tokenizer takes 100 bytes for each token."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

PIECE = 1 << 18
_CONTEXT, _TRIES = 512, 16
# In the tested kinds of tokenizer a word ends here, whatever comes before and after: between a letter and a space
# before another, or after one line break that has no space beside it.
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])|(?<=\S\n)(?=[^\W\d_])")


def pieces_of(text: str, ids_of: Callable[[str], Sequence[int]]) -> Iterator[str]:
    start = 0
    while len(text) - start > 2 * PIECE:
        places = (match.start() for match in islice(_BETWEEN_WORDS.finditer(text, start + PIECE), _TRIES))
        if (stop := next((place for place in places if _keeps_ids(text, place, ids_of)), None)) is None:
            break
        yield text[start:stop]
        start = stop
    yield text[start:]


def _keeps_ids(text: str, place: int, ids_of: Callable[[str], Sequence[int]]) -> bool:
    """An added token may reach over the place, or take the space there."""
    before, after = text[max(0, place - _CONTEXT) : place], text[place : place + _CONTEXT]
    return [*ids_of(before), *ids_of(after)] == list(ids_of(before + after))
