"""A preview for a terminal."""

from collections.abc import Iterator

from . import words
from .findings import Findings

_BARS, _WIDTH, _CHARACTERS = " ▁▂▃▄▅▆▇█", 60, 480


def as_text(found: Findings) -> str:
    return "\n".join(_lines(found))


def _lines(found: Findings) -> Iterator[str]:
    yield from (words.title(found), "")
    rows = words.table(found)
    widths = [max(map(len, column)) for column in zip(*rows)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    names = {name: words.visible(name).ljust(widths[0]) for name in found.sources}
    if len(names) > 1 and found.stretches:
        yield from ("", "Shares, from the start to the end:")
        yield from (f"{shown}  |{_bars(found, name)}|" for name, shown in names.items())
    if packing := words.packing(found):
        yield from ("", packing)
    yield from ("", "Order:")
    yield from (f"{shown}  {words.visible(found.sources[name].order)}" for name, shown in names.items())
    yield from ("", "Rows, with ⟦ ⟧ around the tokens that get a loss:")
    for row in found.decoded:
        pieces, room = [], _CHARACTERS
        for text, has_loss in row.pieces:
            if room > 0:
                pieces.append(f"⟦{words.visible(text[:room])}⟧" if has_loss else words.visible(text[:room]))
            room -= len(text)
        yield f"{names[row.source]}  {''.join(pieces)}{' ...' * (room < 0)}"
    yield from ("", words.method(found))


def _bars(found: Findings, name: str) -> str:
    places = ((column + 0.5) / _WIDTH * found.stretches[-1].stop for column in range(_WIDTH))
    shares = (next(each for each in found.stretches if each.stop >= place).shares.get(name, 0) for place in places)
    return "".join(_BARS[max(round(share * (len(_BARS) - 1)), share > 0)] for share in shares)
