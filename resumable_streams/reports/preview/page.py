"""A preview as HTML. It has no script and loads nothing, and all text that is not ours goes through `_text`."""

from collections.abc import Iterator
from html import escape

from . import words
from .findings import Findings

_COLORS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#999999", "#ee7733")
_WIDTH, _HEIGHT, _MARGIN = 720, 180, 40
_STYLE = """
.rs-preview { font: 14px/1.5 system-ui, sans-serif; max-width: 60em; }
.rs-preview table { border-collapse: collapse; }
.rs-preview th, .rs-preview td { text-align: left; padding: 0.2em 1.2em 0.2em 0; border-bottom: 1px solid #8884; }
.rs-preview pre { white-space: pre-wrap; overflow-wrap: anywhere; border: 1px solid #8886; padding: 0.6em;
  max-height: 16em; overflow-y: auto; }
.rs-preview mark { background: #22883344; color: inherit; }
.rs-preview svg { max-width: 100%; }
.rs-preview svg text { fill: currentColor; font-size: 12px; }
"""


def _text(text: str) -> str:
    return escape(words.visible(text, kept="\n\t"))


def as_page(found: Findings) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        f"<title>{_text(words.title(found))}</title>\n{as_part_of_a_page(found)}\n</html>\n"
    )


def as_part_of_a_page(found: Findings) -> str:
    """The two last classes keep a notebook from setting $...$ as mathematics."""
    body = "\n".join(_parts(found))
    return f'<div class="rs-preview tex2jax_ignore mathjax_ignore">\n<style>{_STYLE}</style>\n{body}\n</div>'


def _parts(found: Findings) -> Iterator[str]:
    head, *rows = words.table(found)
    yield f"<h2>{_text(words.title(found))}</h2>"
    yield "<table><tr>" + "".join(f"<th>{_text(cell)}</th>" for cell in head) + "</tr>"
    for number, (name, *cells) in enumerate(rows):
        key = f'<span style="color: {_color(number)}">■</span> {_text(name)}'
        yield f"<tr><td>{key}</td>" + "".join(f"<td>{_text(cell)}</td>" for cell in cells) + "</tr>"
    yield "</table>"
    if len(rows) > 1 and found.stretches:
        yield "<h3>Shares through the run</h3>"
        yield from _plot(found)
    if packing := words.packing(found):
        yield f"<h3>Packing</h3><p>{_text(packing)}</p>"
    yield "<h3>Order</h3><ul>"
    yield from (f"<li><b>{_text(name)}</b> {_text(each.order)}</li>" for name, each in found.sources.items())
    yield "</ul><h3>Rows, with the <mark>tokens that get a loss</mark> marked</h3>"
    for row in found.decoded:
        pieces = (f"<mark>{_text(text)}</mark>" if has_loss else _text(text) for text, has_loss in row.pieces)
        yield f"<p>A row that begins with <b>{_text(row.source)}</b>:</p><pre>\n{''.join(pieces)}</pre>"
    yield f"<p>{_text(words.method(found))}</p>"


def _color(number: int) -> str:
    return _COLORS[number % len(_COLORS)]


def _plot(found: Findings) -> Iterator[str]:
    """One band for each source, the first at the top."""
    length, width, height = found.stretches[-1].stop, _WIDTH + 2 * _MARGIN, _HEIGHT + _MARGIN
    yield f'<svg role="img" aria-label="Shares of the sources" width="{width}" viewBox="0 -10 {width} {height}">'
    edges = [
        (_MARGIN + _WIDTH * each.start / length, _MARGIN + _WIDTH * each.stop / length) for each in found.stretches
    ]
    tops = [0.0] * len(edges)
    for number, name in enumerate(found.sources):
        bottoms = [top + _HEIGHT * each.shares.get(name, 0) for top, each in zip(tops, found.stretches)]
        upper, lower = ([f"{x:.1f},{y:.1f}" for pair, y in zip(edges, ys) for x in pair] for ys in (tops, bottoms))
        points = " ".join([*upper, *reversed(lower)])
        yield f'<polygon fill="{_color(number)}" points="{points}"><title>{_text(name)}</title></polygon>'
        tops = bottoms
    for part in (0, 0.25, 0.5, 0.75, 1):
        place = f'x="{_MARGIN + _WIDTH * part}" y="{_HEIGHT + 18}"'
        yield f'<text {place} text-anchor="middle">{words.amount(length * part)}</text>'
    for part in (0, 0.5, 1):
        yield f'<text x="{_MARGIN - 5}" y="{_HEIGHT * (1 - part) + 4}" text-anchor="end">{part:.0%}</text>'
    yield "</svg>"
