"""Making packed rows of fragments of documents."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from ...core.block import Row
from ...core.lane import Lane
from ...errors import ResumableError
from ...ledger.counters import CUT, DROPPED, EXCLUDED, PACKED, PADDED, SOURCE, amounts_of
from ...ledger.origins import Counted, Origin, Part
from ..marks import IGNORED_LABEL, LABELS, Array
from .documents import Document, Fragment
from .packing import Packing

POSITION_IDS, SEGMENT_IDS, SOURCE_IDS = "position_ids", "segment_ids", "source_ids"
NO_SOURCE = -1
_Piece = tuple[Document, int, int]
"""The start and the stop of some of its tokens."""


def is_worth_making(packing: Packing, fragments: Sequence[Fragment]) -> bool:
    """A row that has nothing to learn would give a loss of NaN."""
    return fragments[0].has_loss or not packing.drops_rows_without_loss or any(each.has_loss for each in fragments)


def drop(fragments: Sequence[Fragment], lane: Lane) -> int:
    """Gives the number of their tokens."""
    lane.ledger_writer.dropped(Part(fragment.whole, len(fragment)) for fragment in fragments)
    return sum(map(len, fragments))


def packed_rows(packing: Packing, rows: Sequence[Sequence[Fragment]]) -> list[Row]:
    """Each is padded if need be. A column is made in one piece for all of them, which costs far less for each."""
    pieces: list[_Piece] = []
    sizes, segments, padding = [], [], None
    for fragments in rows:
        missing = packing.length
        for number, fragment in enumerate(fragments, 1):
            document, start, stop = fragment.document, fragment.start, fragment.stop
            pieces.append((document, start, stop))
            if fragment.end and stop > len(document.tokens):
                pieces.append((fragment.end, 0, 1))
            sizes.append(stop - start)
            segments.append(number)
            missing -= stop - start
        if missing:  # the padding is a document of its own
            pieces.append((padding := padding or _padding(packing), 0, missing))
            sizes.append(missing)
            segments.append(0)
    columns = _columns(packing, pieces, np.array(sizes), segments) if rows else {}
    if packing.source_names and rows:
        sources = (_source_of(packing, fragment.whole.origin) for fragments in rows for fragment in fragments)
        columns[SOURCE_IDS] = np.repeat([next(sources) if number else NO_SOURCE for number in segments], sizes)
    by_row = zip(*(values.reshape(-1, packing.length) for values in columns.values()))
    return [dict(zip(columns, values)) for values in by_row]


def _source_of(packing: Packing, origin: Origin) -> int:
    name, *others = {counter for counter, _, _ in amounts_of(origin) if counter.startswith(SOURCE)}
    if others:
        raise ResumableError(
            "source_ids=True cannot tell a document's source, since a batched map after the mix has regrouped the rows "
            "of several. Apply that map to each source."
        )
    return bisect_left(packing.source_names, name.removeprefix(SOURCE))


def _columns(packing: Packing, pieces: list[_Piece], sizes: Array, segments: list[int]) -> dict[str, Array]:
    """`sizes` and `segments` are by fragment."""
    tokens = np.concatenate([document.tokens[start:stop] for document, start, stop in pieces])
    columns, starts = {packing.column: tokens}, sizes.cumsum() - sizes
    for name in [*packing.columns, *[LABELS] * (packing.gives_labels and LABELS not in packing.columns)]:
        if name != LABELS:
            columns[name] = np.concatenate([document.others[name][start:stop] for document, start, stop in pieces])
        elif all(document.labels is document.tokens for document, _, _ in pieces):
            columns[name] = tokens.copy()
        else:
            columns[name] = np.concatenate([document.labels[start:stop] for document, start, stop in pieces])
    if packing.gives_labels:
        columns[LABELS][starts] = IGNORED_LABEL  # no document is predicted from the one before it
    if packing.position_ids:
        columns[POSITION_IDS] = np.arange(len(tokens)) - starts.repeat(sizes)
    if packing.segment_ids:
        columns[SEGMENT_IDS] = np.repeat(segments, sizes)
    return columns


def _padding(packing: Packing) -> Document:
    def filled(value: float) -> Array:
        return np.full(packing.length, value, np.float32 if isinstance(value, float) else np.int64)

    label = IGNORED_LABEL if packing.gives_labels else int(packing.columns.get(LABELS, IGNORED_LABEL))
    others = {name: filled(value) for name, value in packing.columns.items()}
    return Document(filled(packing.padding_token), filled(label), others)


def origin_of(packing: Packing, fragments: Sequence[Fragment], dropped: int, excluded: int = 0) -> Origin:
    """Of a packed row. It also counts `dropped` tokens and `excluded` documents, which have no row of their own."""
    parts: list[Origin] = []
    size = cut = documents = 0
    for fragment in fragments:
        start, own = fragment.start, fragment.stop - fragment.start
        parts.append(Part(fragment.whole, own, start))
        size += own
        if start:
            cut += own
        else:
            documents += 1
    origin: Origin = parts
    for counter, tokens in ((PADDED, packing.length - size), (CUT, cut), (DROPPED, dropped)):
        if tokens:
            origin = Counted(origin, counter, tokens, 0)
    if excluded:
        origin = Counted(origin, EXCLUDED, 0, excluded)
    return Counted(origin, PACKED, size, documents)
