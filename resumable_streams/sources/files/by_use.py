"""The rows of a source of files that a job has read, or that it has not. Slices become ranges of offsets for that."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

from ...core.block import Block, Row
from ...core.lane import Lane
from ...formats.base import Anchor, Extent
from ...ledger.assignments import Assignment, Carryover
from ...ledger.origins import Address
from ...ledger.route import Route
from ...ledger.slices import Slice, Unread
from ...ledger.turns import Order
from ...storage.file import File
from ..base import UnreadPass
from ..ranges import END, Ranges, complement, intersection, union
from .corpus import Corpus
from .fetching import FilesFetcher

_Open = Callable[[Lane], Iterator[Block]]


class _ByFile:
    """One pass. It may have millions of turns, so those are kept as numbers until their file is reached."""

    def __init__(self, corpus: Corpus, unread: UnreadPass) -> None:
        self._corpus, self.unmet = corpus, unread.unmet
        self._listed: dict[int, list[Slice]] = defaultdict(list)
        self._turns: dict[int, dict[Order, array[int]]] = defaultdict(lambda: defaultdict(partial(array, "q")))
        for slice_ in unread.slices:
            self._listed[slice_.file].append(slice_)
        for hand in unread.hands:
            for turn in map(hand.turn, range(hand.length)):
                for slice_ in corpus.slices_at(hand.order, turn):
                    self._turns[slice_.file][hand.order].append(turn)

    def slices(self, file: int) -> list[Slice]:
        cells = (self._corpus.slices_at(order, turn) for order, own in self._turns[file].items() for turn in own)
        return [*self._listed[file], *(slice_ for cell in cells for slice_ in cell if slice_.file == file)]


def rows_by_use(
    corpus: Corpus, fetcher: FilesFetcher, open_lane: _Open, passes: Sequence[UnreadPass], *, seen: bool
) -> Iterator[tuple[Address, Row]]:
    by_file = [_ByFile(corpus, each) for each in passes]
    for number, whole in corpus.whole_files.items():
        first = next((index for index, each in enumerate(by_file) if each.unmet.has(number)), len(by_file))
        slices = [each.slices(number) for each in by_file[first:]]
        unseen: Ranges = []
        if slices and all(slices):
            unseen = intersection(*(_unread(corpus, open_lane, own) for own in slices))
        wanted = complement(unseen) if seen else unseen
        if wanted and (ranges := intersection(wanted, _in_the_source(corpus, corpus.extent(whole)))):
            places: list[Anchor] = [each.place for own in slices for each in own if each.place]
            restarts = [place for place in places if "restart" in place and "codec" in place]
            yield from fetcher.rows_in(corpus.shard(whole), ranges, restarts)


def _in_the_source(corpus: Corpus, extent: Extent) -> Ranges:
    """What `take`, `skip` and `split` leave of a file."""
    selected = [range(extent.first, END if extent.stop is None else extent.stop)]
    return intersection(selected, *(complement(union(each.offsets_near(extent))) for each in corpus.hold_outs))


def _unread(corpus: Corpus, open_lane: _Open, slices: list[Slice]) -> Ranges:
    found: list[range] = []
    with closing(File(corpus.shard(slices[0]), corpus.reader.store, known=corpus.visit(slices[0], 0).known)) as file:
        for slice_ in slices:
            offsets = range(END)
            if corpus.splits(slice_) and not corpus.is_whole(slice_):
                offsets = corpus.reader.offsets_of(file, corpus.extent(slice_))
            found += _by_reading(open_lane, slice_, offsets.stop) if slice_.is_begun or slice_.share else [offsets]
    return union(found)


def _by_reading(open_lane: _Open, slice_: Slice, stop: int) -> list[range]:
    """As far as its last row that has been used."""
    unread, found = Unread(slice_), list[range]()
    with closing(Lane(carryover=Carryover(assignments={Route().name: Assignment(spans=[[slice_]])}))) as lane:
        for place, row in (origin for block in open_lane(lane) for origin in block.origins):
            offset = place.offsets()[row]
            if unread.has_all_from(place.first + row):
                return [*found, range(offset, stop)]
            found.append(range(offset, offset + 1))
    return found
