"""What a lane was dealt when the run changed. Until the epoch ends, it reads this in place of its usual shares.

States hold these classes, so their field names are fixed.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ..randomness import key_of
from .bits import Bits
from .slices import Slice

WholeFiles = tuple[int, int]
"""A range of a pass's `files`, in their order."""


class Assignment(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A lane's part of what is unread of one pass over one source."""

    spans: list[list[Slice | WholeFiles | None]]
    """None stands for a slice that has been read since."""
    files: str = ""
    """As `Bits`, the numbers of the files that nobody has begun."""
    order: int | None = None
    """The key that shuffles those files."""
    number: int = 0
    """How many passes over the source come before this one in the epoch."""
    read: int = 0
    """This lane's part of the bytes that were read before the change."""
    left: float = 1.0
    """The share of the source's bytes that was unread."""


class Absent(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A source that has left the plan, or files that have left their source. Each lane keeps a part of the rest."""

    source: dict[str, Any]
    passes: list[list[Assignment]]
    """One list, or two for a `skip` that reads the head of its source apart from the rest."""
    copy: int = 0
    """Tells apart sources with the same description."""
    name: str = ""


class Carryover(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Its mappings are by the name of a route."""

    changes: int = 0
    """How many changes the lane has been through in this epoch."""
    passes: dict[str, Assignment] = {}
    laps: dict[str, tuple[int, int]] = {}
    """For a repeat, or a source of a mix: the first and the last lap that were under way."""
    takes: dict[str, int] = {}
    """How many more rows a `take` after a shuffle gives in this lane."""
    indices: dict[str, int] = {}
    """The index at which a map with indices goes on."""
    scheduled: float = 0.0
    """The job's count of rows or tokens at which the schedule of a mix goes on."""
    absent: list[Absent] = []
    bad_rows: int = 0
    bad_files: int = 0


NOTHING = Carryover()


def in_order(files: Iterable[int], order: int | None) -> list[int]:
    return sorted(files) if order is None else sorted(files, key=lambda file: key_of(order, file))


def packed(spans: list[list[Slice]], order: int | None, is_whole: Callable[[Slice], bool]) -> Assignment:
    """A pass in which the whole files take a bit each."""
    files = {slice_.file for span in spans for slice_ in span if is_whole(slice_)}
    places = {file: place for place, file in enumerate(in_order(files, order))}
    packed_spans: list[list[Slice | WholeFiles | None]] = []
    for span in spans:
        items: list[Slice | WholeFiles | None] = []
        for slice_ in span:
            if not is_whole(slice_):
                items.append(slice_)
            elif items and isinstance(run := items[-1], tuple) and run[1] == places[slice_.file]:
                items[-1] = (run[0], run[1] + 1)
            else:
                items.append((places[slice_.file], places[slice_.file] + 1))
        packed_spans.append(items)
    return Assignment(spans=packed_spans, files=Bits.of(list(files)).text(), order=order if files else None)


def unpacked(carryover: Assignment, whole_file: Callable[[int], Slice]) -> list[list[Slice | None]]:
    """The pass's spans, with a slice for each whole file."""
    files = in_order(Bits.parse(carryover.files).numbers().tolist(), carryover.order)
    spans: list[list[Slice | None]] = []
    for items in carryover.spans:
        span: list[Slice | None] = []
        for item in items:
            span += map(whole_file, files[slice(*item)]) if isinstance(item, tuple) else [item]
        spans.append(span)
    return spans
