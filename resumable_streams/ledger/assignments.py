"""What a lane reads in one pass over a source, and what else it carries over from a change.

States hold these classes, so their field names are fixed.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from ..randomness import key_of
from .bits import Bits
from .slices import Slice
from .turns import Hand

WholeFiles = tuple[int, int]
"""A range of an assignment's `files`, in their order. It stands for a slice of each."""
Item = Slice | WholeFiles | None
"""None keeps the number of a slice that has been read since."""
READ = Slice(hi=0)
"""What `Assignment.slices` gives for that."""


class Assignment(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What one lane reads in one pass over one source, whether from a fresh start or after a change.

    The lane reads each span from its first slice to its last, and takes a row from each span in turn. Whole files take
    only a bit each:

    >>> whole = {file: Slice(file=file, hi=100) for file in range(3)}
    >>> span = [Slice(file=0, lo=60, hi=100), whole[1], whole[2]]
    >>> assignment = Assignment.of([span], order=None, is_whole=lambda each: each.lo == 0)
    >>> assignment.spans[0][1:]
    [(0, 2)]
    >>> [(each.file, each.lo) for each in assignment.unread(whole.get)]
    [(0, 60), (1, 0), (2, 0)]
    """

    spans: list[list[Item]]
    files: str = ""
    """As `Bits`, the numbers of the files that nobody has begun."""
    order: int | None = None
    """The key that shuffles those files."""
    hands: tuple[Hand, ...] = ()
    """Under a shuffle by slices. The spans take these turns one after another, each once it has read its own items."""
    number: int = 0
    """How many passes over the source come before this one in the epoch."""
    read: int = 0
    """This lane's part of the bytes that were read before the change."""
    left: float = 1.0
    """The share of the source's bytes that was unread."""
    unmet: str | None = None
    """As `Unmet`. Format 2 lacks it."""

    @classmethod
    def of(cls, spans: list[list[Slice]], order: int | None, is_whole: Callable[[Slice], bool]) -> "Assignment":
        files = {each.file for span in spans for each in span if is_whole(each)}
        places = {file: place for place, file in enumerate(in_order(files, order))}
        packed_spans: list[list[Item]] = []
        for span in spans:
            items: list[Item] = []
            for each in span:
                if not is_whole(each):
                    items.append(each)
                elif items and isinstance(run := items[-1], tuple) and run[1] == places[each.file]:
                    items[-1] = (run[0], run[1] + 1)
                else:
                    items.append((places[each.file], places[each.file] + 1))
            packed_spans.append(items)
        return cls(spans=packed_spans, files=Bits.of(list(files)).text(), order=order if files else None)

    def slices(self, whole_file: Callable[[int], Slice]) -> list[list[Slice]]:
        """The slices of each span. The ledger knows them by their places in these lists."""
        files = in_order(Bits.parse(self.files).numbers().tolist(), self.order) if self.files else []
        spans: list[list[Slice]] = []
        for items in self.spans:
            span: list[Slice] = []
            for item in items:
                if isinstance(item, tuple):
                    span += map(whole_file, files[item[0] : item[1]])
                else:
                    span.append(item or READ)
            spans.append(span)
        return spans

    def unread(self, whole_file: Callable[[int], Slice]) -> list[Slice]:
        return [each for span in self.slices(whole_file) for each in span if each is not READ]

    def listed(self) -> Iterator[tuple[int, int, Slice]]:
        """The slices that are written out, as all begun ones are. Each comes after its span and its number in that."""
        for span, items in enumerate(self.spans):
            number = 0
            for item in items:
                if isinstance(item, Slice):
                    yield span, number, item
                number += item[1] - item[0] if isinstance(item, tuple) else 1

    def but(self, **changes: object) -> "Assignment":
        return msgspec.structs.replace(self, **changes)


class Absent(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A source that has left the plan, or files that have left their source. Each lane keeps a part of the rest."""

    source: dict[str, Any]
    """As in a state's plan."""
    assignments: list[list[Assignment]] = msgspec.field(name="passes")
    """One list of passes, or two for a `skip` that reads the head of its source apart from the rest."""
    copy: int = 0
    """Tells apart sources with the same description."""
    name: str = ""


class Carryover(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What a lane was given at the last change. It holds until the epoch ends. Mappings are by the name of a route."""

    changes: int = 0
    """How many changes the lane has been through in this epoch."""
    assignments: dict[str, Assignment] = msgspec.field(name="passes", default_factory=dict)
    laps: dict[str, tuple[int, int]] = {}
    """For a repeat, or a source of a mix: the first and the last lap that were under way."""
    takes: dict[str, int] = {}
    """How many more rows a `take` after a shuffle gives in this lane."""
    indices: dict[str, int] = {}
    """The index at which a map with indices goes on."""
    scheduled: float = 0.0
    """The job's count of rows or tokens at which the schedule of a mix goes on."""
    absent: list[Absent] = []
    joined: list[str] = []
    """The first passes of the sources that were added at the change."""
    bad_rows: int = 0
    bad_files: int = 0


NOTHING = Carryover()


def in_order(files: Iterable[int], order: int | None) -> list[int]:
    if order is None:
        return sorted(files)
    return sorted(files, key=lambda file: key_of(order, file))
