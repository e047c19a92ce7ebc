"""A source's files, with their reader and what `take` and `skip` leave of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, lru_cache, partial
from typing import TypedDict

from ...core.rules import Rules
from ...formats.base import Anchor, Extent, InferredFormat, Reader, Records, Shape, Visit
from ...ledger.slices import Share, Slice
from ...ledger.turns import Hand, Order
from ...randomness import key_of
from ...storage.file import ReadAhead
from ...storage.settings import Shard
from .config import FilesConfig
from .counting import Cut
from .file_list import FileList
from .hold_out import Counts, HoldOut, without
from .layout import Layout
from .partition import Partition

_OVERHANG_ROWS = 4


class GoneFile(TypedDict):
    name: str
    size: int


class History(TypedDict):
    """See `version1.py`."""

    epoch: int
    generations: list[list[list[int] | GoneFile]]


FileSamples = Sequence[tuple[int, int]]
"""The numbers of a few files, each with a hash of its head."""


class FilesFacts(TypedDict, total=False):
    format: InferredFormat
    rules: int
    limit: int
    """For `take` on one lane, which can simply count its rows."""
    cuts: tuple[Cut, Cut | None]
    """For `take` and `skip` otherwise: where the selected rows begin and end."""
    bytes: int
    """The size of what lies between the cuts, for progress."""
    history: History
    samples: FileSamples
    shape: Sequence[float] | None
    """A `Shape`, or None for a server that ignores Range."""
    slice_bytes: int
    """Under a shuffle. With 0, and in a run of format 2, a lane reads whole files."""
    streams: int
    """Fewer than its config has, where a mix has divided a lane's memory among its sources."""
    held: Sequence[Counts]
    """For each split. After a change of files it keeps the earlier places too."""


@dataclass(frozen=True, eq=False)
class Corpus:
    """It knows what each file's number in a `Slice` stands for. That of a saved source has no list of files."""

    config: FilesConfig
    files: FileList
    given_reader: Reader
    facts: FilesFacts

    @cached_property
    def reader(self) -> Reader:
        return self.given_reader.with_inferred(self.facts.get("format", {})).following(self.facts.get("rules", 1))

    @property
    def start(self) -> Cut:
        return self.facts["cuts"][0] if "cuts" in self.facts else (0, 0)

    @property
    def stop(self) -> Cut | None:
        return self.facts["cuts"][1] if "cuts" in self.facts else None

    @property
    def shape(self) -> Shape | None:
        return Shape._make(shape) if (shape := self.facts.get("shape")) else None

    def uncut(self) -> "Corpus":
        """With the rows that `take`, `skip` and `split` leave out."""
        config = self.config.but(splits=(), is_held_out=False)
        return replace(self, config=config, facts={**self.facts, "cuts": ((0, 0), None)})

    @cached_property
    def hold_outs(self) -> list[HoldOut]:
        found: list[HoldOut] = []
        for split, counts in zip(self.config.splits, self.facts.get("held", ())):
            found.append(HoldOut(split, counts, self.reader, self.files.known, tuple(found)))
        return found

    @property
    def lasting_facts(self) -> FilesFacts:
        """Those that still hold after a change."""
        facts = self.facts.copy()
        facts.pop("history", None)
        return facts

    @property
    def counted_files(self) -> int:
        """Of how many files, from the first on, `take` and `skip` have counted rows."""
        count = self.config.summary["count"]
        if "limit" in self.facts:
            return count
        return min(count, max((cut[0] + 1 for cut in (self.start, self.stop) if cut and any(cut)), default=0))

    def shard(self, slice_: Slice) -> Shard:
        return self.files.shards[slice_.file]

    def base_name(self, slice_: Slice) -> str:
        return self.shard(slice_).name.rpartition("/")[2]

    def splits(self, slice_: Slice) -> bool:
        return self._splits(self.shard(slice_))

    def _splits(self, shard: Shard) -> bool:
        return self.reader.splits(shard) and not self.config.transcoded  # the reader of a saved source has no options

    @cached_property
    def whole_files(self) -> dict[int, Slice]:
        """By its number, a slice for each file that has selected rows."""
        shards, reader = self.files.shards, self.reader
        count = min(self.stop[0] + bool(self.stop[1]), len(shards)) if self.stop else len(shards)
        slices = {}
        for file in range(self.start[0], count):
            shard, lo, hi = shards[file], 0, shards[file].size
            # An offset can be past the file's size, when the file's name hides that it is compressed.
            if file == self.start[0] and self._is_cut_by_bytes(shard):
                lo = max(0, min(self.start[1], hi - 1))
            if self.stop and file == self.stop[0] and self._is_cut_by_bytes(shard):
                hi = min(self.stop[1], hi)
            if self.config.is_held_out and not self.hold_outs[-1].bytes_in(shard):
                continue
            if lo < hi or reader.lacks_bytes(shard):
                slices[file] = Slice(file=file, lo=lo, hi=hi)
        return slices

    def _is_cut_by_bytes(self, shard: Shard) -> bool:
        return self.reader.offsets_are_bytes and self._splits(shard)

    @cached_property
    def size(self) -> int:
        return sum(each.hi - each.lo for each in self.whole_files.values())

    def is_whole(self, slice_: Slice) -> bool:
        whole = self.whole_files[slice_.file]
        return slice_.is_untouched and (slice_.lo, slice_.hi) == (whole.lo, whole.hi)

    def extent(self, slice_: Slice, epoch: int = 0) -> Extent:
        """What the reader must be asked for, to get the slice's rows."""
        first = self.start[1] if slice_.file == self.start[0] else 0
        stop = self.stop[1] if self.stop and slice_.file == self.stop[0] else None
        random_key = slice_.keys[0] if slice_.keys else None
        return Extent(self.shard(slice_), slice_.lo, slice_.hi, first, stop, slice_.outer, random_key, epoch)

    def visit(self, slice_: Slice, at_once: int) -> Visit:
        overhang = round(_OVERHANG_ROWS * shape.row) if (shape := self.shape) else 0
        return Visit(self.files.known.of(self.shard(slice_), self.reader.store), at_once, overhang)

    def read(self, slice_: Slice, extent: Extent, anchor: Anchor | None, read_ahead: ReadAhead) -> Iterator[Records]:
        """Like `Reader.read`. Rows that a split leaves out are no records, and so have no numbers in their slice."""
        reader, left_out = self.reader_of(slice_), self.hold_outs
        if self.config.splits and not reader.seeks:  # a generator must give each row at the same offset in every pass
            extent = extent._replace(random_key=0, epoch=0)
        if self.config.is_held_out:
            *left_out, own = left_out
            blocks, extent = own.read(reader, extent, anchor, read_ahead), extent._replace(lo=0, hi=extent.shard.size)
        else:
            blocks = reader.read(extent, anchor, read_ahead)
        return _without_hold_outs(blocks, left_out, extent) if left_out else blocks

    def reader_of(self, slice_: Slice) -> Reader:
        return self._reader_by_rules_1 if slice_.rules == 1 else self.reader

    @cached_property
    def _reader_by_rules_1(self) -> Reader:
        return self.reader.following(1)

    @cached_property
    def partition(self) -> Callable[[int, bool, int | None, Rules], Partition]:
        """Cached, since every lane of a process needs the same one, and sorting 100,000 files takes a while."""
        return lru_cache(maxsize=8)(self._partition)

    def _partition(self, lanes: int, even: bool, order: int | None, rules: Rules) -> Partition:
        slices = list(self.whole_files.values())
        if order is not None:
            slices = self.shuffled(slices, order, rules)
        return Partition(slices, lanes, self.splits, self.base_name, even, rules.shares_few_files)

    @cached_property
    def layout(self) -> Callable[[str], Layout]:
        """Parses one of these files."""
        return lru_cache(maxsize=64)(partial(Layout.parse, whole_files=self.whole_files))

    @cached_property
    def order(self) -> Callable[[int | None, int, int, bool], Order]:
        """Of all its bytes, by the key, the size of a slice, the lanes, and whether their shares must be even."""
        layout = Layout(self.whole_files.values(), self.whole_files)
        return lru_cache(maxsize=8)(layout.order)

    def slices_at(self, order: Order, turn: int) -> Iterator[Slice]:
        grain = None if self.reader.offsets_are_bytes else order.grain
        return self.layout(order.layout).slices_in(order.cell(turn), order.count, grain)

    def renumbered(self, hands: Iterable[Hand], place_of: Callable[[int], int | None], to: "Corpus") -> list[Hand]:
        """The same turns, over those of its files that have a place in the other corpus."""

        @cache
        def moved(order: Order) -> Order:
            layout = self.layout(order.layout).renumbered(place_of, to.whole_files)
            return order.but(layout=layout.text(), size=layout.size)

        return [hand.but(order=order) for hand in hands if (order := moved(hand.order)).size]

    def shuffled(self, slices: list[Slice], key: int, rules: Rules) -> list[Slice]:
        """A file's place depends on its base name, which stays the same when a file in another folder joins."""
        seen: Counter[str] = Counter()
        places = []
        for name in map(self.base_name, slices):
            places.append(key_of(key, name, seen[name]) if seen[name] else key_of(key, name))
            seen[name] += rules.separates_equal_names
        return [slices[index] for index in sorted(range(len(slices)), key=places.__getitem__)]

    def spans(self, share: list[Slice], most: int, grain: int) -> list[list[Slice]]:
        """A lane's share of a partition with this `grain`, cut into spans of about equal bytes."""
        if not share:
            return []
        count = max(1, min(most, sum(each.lo < each.hi for each in share)))
        partition = Partition(share, count, self.splits, self.base_name)
        return [[self._readable(each, grain) for each in partition.share(number)] for number in range(count)]

    def part_of(self, files: Iterable[int], lane: int, lanes: int) -> list[Slice]:
        """One lane's part of these files."""
        slices = [self.whole_files[file] for file in files]
        partition = Partition(slices, lanes, self.splits, self.base_name, share_few=True)
        return [self._readable(each, 0) for each in partition.share(lane)]

    def _readable(self, cut: Slice, grain: int) -> Slice:
        """A partition cuts any file by bytes. Here that becomes a range of rows, or a share of them, where it must."""
        size = self.shard(cut).size
        if cut.hi - cut.lo == size:
            return cut.but(share=None) if cut.share else cut
        if not self.splits(cut):
            return Slice(file=cut.file, hi=size, share=cut.share or Share(cut.lo, cut.hi, size))
        if self.reader.offsets_are_bytes:
            return cut
        return cut.but(outer=(cut.lo, cut.hi, grain))

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def _without_hold_outs(blocks: Iterator[Records], hold_outs: Sequence[HoldOut], extent: Extent) -> Iterator[Records]:
    left_out = [offsets for each in hold_outs for offsets in each.offsets_near(extent)]
    for records in blocks:
        yield without(records, left_out)
