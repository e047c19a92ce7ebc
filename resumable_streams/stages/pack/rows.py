"""Making a packed row of fragments of documents."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ...core.block import Row
from ...core.lane import Lane
from ...ledger.counters import CUT, DROPPED, PACKED, PADDED
from ...ledger.origins import Counted, Origin, Part
from ..marks import IGNORED_LABEL, LABELS, Array
from .documents import Fragment
from .packing import Packing

POSITION_IDS, SEGMENT_IDS = "position_ids", "segment_ids"


def drop_if_without_loss(packing: Packing, fragments: Sequence[Fragment], lane: Lane) -> int:
    """How many tokens are dropped: all, if their row would have nothing to learn and so a loss of NaN, or else 0."""
    if not packing.drops_rows_without_loss or any(fragment.has_loss for fragment in fragments):
        return 0
    lane.ledger_writer.dropped(Part(fragment.whole, len(fragment)) for fragment in fragments)
    return sum(map(len, fragments))


def packed_row(packing: Packing, fragments: Sequence[Fragment], dropped: int) -> tuple[Row, Origin]:
    """The row, padded if need be. It also counts `dropped` tokens, which have no row of their own."""
    lengths = [fragment.stop - fragment.start for fragment in fragments]
    starts, padding = [0, *accumulate(lengths)], packing.length - sum(lengths)
    documents = [fragment.document for fragment in fragments]

    def joined(arrays: list[Array], filler: float) -> Array:
        parts = [array[fragment.start : fragment.stop] for array, fragment in zip(arrays, fragments)]
        return np.concatenate([*parts, np.full(padding, filler, parts[0].dtype)] if padding else parts)

    row = {packing.column: joined([each.tokens for each in documents], packing.padding_token if padding else 0)}
    for name, filler in packing.columns.items():
        row[name] = joined([each.labels if name == LABELS else each.others[name] for each in documents], filler)
    if packing.gives_labels:
        row[LABELS] = joined([each.labels for each in documents], IGNORED_LABEL)
        row[LABELS][starts[:-1]] = IGNORED_LABEL  # no document is predicted from the one before it
    if packing.position_ids:  # the padding is a document of its own
        row[POSITION_IDS] = np.arange(packing.length) - np.repeat(starts, [*lengths, padding])
    if packing.segment_ids:
        row[SEGMENT_IDS] = np.repeat([*range(1, len(fragments) + 1), 0], [*lengths, padding])
    return row, _origin(fragments, starts[-1], padding, dropped)


def _origin(fragments: Sequence[Fragment], size: int, padding: int, dropped: int) -> Origin:
    later = [len(fragment) for fragment in fragments if fragment.start]
    origin: Origin = [Part(fragment.whole, len(fragment), fragment.start) for fragment in fragments]
    for counter, tokens in ((PADDED, padding), (CUT, sum(later)), (DROPPED, dropped)):
        origin = Counted(origin, counter, tokens, rows=0) if tokens else origin
    return Counted(origin, PACKED, size, rows=len(fragments) - len(later))
