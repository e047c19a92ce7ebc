"""What a lane's spans have not read, for a change."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from ...core.position import START, Position
from ...errors import StateMismatchError
from ...ledger.slices import Slice
from ...ledger.turns import Hand
from .span import Span
from .span_reader import SpanAnchor, from_anchor


class UnreadSlice(NamedTuple):
    span: int
    number: int
    slice_: Slice


def unread_in(
    spans: Sequence[Span], positions: Sequence[Position], begun: Mapping[int, int]
) -> tuple[list[UnreadSlice], list[Hand]]:
    """Each span's slices up to the last that is `begun`, and the turns after those."""
    unread, stops = [], []
    for span, in_span in zip(spans, positions or [START] * len(spans)):
        place = cast(SpanAnchor | None, in_span["at"])
        first, is_open = place["piece"] if place else 0, bool(place and "place" in place)
        stops.append(span.position_after(max(first if is_open else first - 1, begun.get(span.number, -1))))
        slices = dict(span.slices_from(first, stops[-1]))
        if place and is_open:
            if len(spans) != len(positions) or not _is_at_its_file(span, slices.get(first), place):
                raise StateMismatchError(
                    f"{place['file']} is not where the saved run had it, so its source is read in another way "
                    "now. Load the state with that source as it was, and change it at a later checkpoint."
                )
            slices[first] = from_anchor(span.corpus, slices[first], place)
        unread += [UnreadSlice(span.number, number, slice_) for number, slice_ in slices.items()]
    if not spans or not (turns := spans[0].turns).length:
        return unread, []
    reached = min(max(stops) - len(spans) + 1, turns.length)
    behind = sorted(each for stop in stops for each in range(stop, reached, len(spans)))
    return unread, turns.rest(reached, behind)


def _is_at_its_file(span: Span, slice_: Slice | None, place: SpanAnchor) -> bool:
    return slice_ is not None and span.corpus.base_name(slice_) == place["file"].rpartition("/")[2]
