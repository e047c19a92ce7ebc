"""A list of shards as a source."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import ClassVar, TypedDict, cast

from ...core.block import Block, Row, resume
from ...core.cursor import Cursor
from ...core.description import Settings
from ...core.lane import Lane
from ...core.node import Node, within
from ...core.position import START, Position, at
from ...core.round_robin import RoundRobin
from ...core.rules import Rules
from ...errors import StateMismatchError, logger, warn
from ...formats.base import RULES, Extent, InferredFormat, Reader
from ...formats.skips import SkipCounter
from ...ledger.assignments import unpacked
from ...ledger.slices import NumberedPortion, Share, Slice
from ...randomness import key_of
from ...storage.file import ReadAhead
from ...storage.settings import Shard
from .counting import Cut, estimate_rows, locate, pieces_between
from .file_list import FileList
from .partition import Partition, basename
from .span_reader import Assigned, Span, SpanAnchor, SpanReader, unread_in


class FilesAnchor(TypedDict, total=False):
    streams: list[Position]
    """A lane's share is cut into spans that are read in turn. This has the position in each."""
    turn: int
    live: list[int]
    """The spans that have rows left, in the order of their turns."""
    given: int
    """How many rows come before this anchor in the lane."""
    generation: int
    past: list[Position]
    """These two are for `state/version1`: which list of files is being read, and the ends of the earlier lists."""


class FilesResolved(TypedDict, total=False):
    format: InferredFormat
    rules: int
    limit: int
    """For `take` on one lane, which can simply count its rows."""
    cuts: tuple[Cut, Cut | None]
    """For `take` and `skip` otherwise: where the selected rows begin and end."""
    bytes: int
    """The size of what lies between the cuts, for progress."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Files(Node):
    kind: ClassVar[str] = "files"

    files: FileList
    reader: Reader
    features: str | None = None
    rows: tuple[int, int | None] = (0, None)
    shuffle: bool = False
    seed: int | None = None
    streams: int = 1
    """How many files a lane has open at a time."""
    window: int = 0
    """The rows in a window of the shuffle above, which a resume fetches at once. It changes no row."""
    decoding: Callable[[list[Row]], list[Row]] | None = field(default=None, repr=False)
    """For `fetch`: turns the reader's whole rows into those of `datasets`. In a plan, a stage above does that."""

    @property
    def found(self) -> FilesResolved:
        return cast(FilesResolved, self.resolved or {})

    @cached_property
    def resolved_reader(self) -> Reader:
        return self.reader.with_inferred(self.found.get("format", {})).following(self.found.get("rules", 1))

    @cached_property
    def source_name(self) -> str:
        names, root = [shard.name for shard in self.files.shards], self.files.summary["root"]
        if not (root and names):
            return self.reader.name
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(min(names), max(names)))
        return root + "".join(letter for letter, _ in shared) + "*" * (len(names) > 1)

    @cached_property
    def _skips(self) -> SkipCounter:
        return SkipCounter(self.files.summary["root"] or "a source")

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = _anchor_of(position)
        if self.window and self.generations(lane) == 1:
            blocks = self._open_spans(lane, anchor, self.window + position.get("skip", 0))
        else:
            blocks = self.read(lane, anchor)
        return resume(blocks, position, lane)

    def read(self, lane: Lane, anchor: FilesAnchor) -> Iterator[Block]:
        return self._open_spans(lane, anchor, 0)

    def _open_spans(self, lane: Lane, anchor: FilesAnchor, rows_needed: int) -> Iterator[Block]:
        """Not a generator, so that the downloads of all lanes start together, when they are opened."""
        spans = self.spans(lane, anchor.get("generation", 0))
        sizes = [part.slice_.size for span in spans for part in span.parts]
        self._skips.expect(lane.index, len(sizes), sum(sizes))
        root, cursors = self.files.summary["root"], {}
        rows_each = -(-rows_needed // max(1, len(anchor.get("live", spans))))
        for number, (span, position) in enumerate(zip(spans, anchor["streams"] or [START] * len(spans))):
            lane.open_files.add(read_ahead := ReadAhead(len(spans), resumed=bool(anchor["streams"])))
            blocks = SpanReader(span, root, lane, read_ahead, self._skips).open(position, rows_each)
            cursors[number] = Cursor(blocks, position)
        return self._blocks(anchor, RoundRobin(cursors, anchor["turn"]))

    def spans(self, lane: Lane, generation: int = 0) -> list[Span]:
        """What the lane reads on this pass, as the lists of slices that it takes rows from in turn."""
        if carryover := lane.assignment:
            key, spans = self._random_key(lane), unpacked(carryover, self.whole_file)
            epoch = self._epoch(lane)
            return [
                Span(number, [self._assigned(each, key, epoch) for each in span]) for number, span in enumerate(spans)
            ]
        share = self._share(lane, generation)
        count = min(self.streams, sum(piece.lo < piece.hi for piece in share) or min(1, len(share)))
        partition = Partition(share, max(1, count), self.splits)
        return [
            Span(span_number(generation, number), list(map(self._as_portion, partition.share(number))))
            for number in range(count)
        ]

    def generations(self, lane: Lane) -> int:
        """How many lists of files the lane reads, one after another. Only a version-1 state can have several."""
        return 1

    def unread(self, lane: Lane, position: Position) -> Iterator[NumberedPortion]:
        if not self.files.shards:
            return
        anchor = _anchor_of(position)
        positions = anchor["streams"]
        # These count a take's bytes in another way, so a file that they have begun is not cut again.
        is_inexact = "limit" in self.found or (self.rows[1] is not None and self.found.get("rules", 1) == 1)
        for generation in range(anchor.get("generation", 0), self.generations(lane)):
            spans = self.spans(lane, generation)
            for span, in_span in zip(spans, positions or [START] * len(spans)):
                place = cast(SpanAnchor | None, in_span["at"])
                if place and "file" in place and (len(spans) != len(positions) or not _is_at_its_file(span, place)):
                    raise StateMismatchError(
                        f"{place['file']} is not where the saved run had it, so its source is read in another way now. "
                        "Load the state with that source as it was, and change it at a later checkpoint."
                    )
                for number, slice_ in unread_in(span, place):
                    if is_inexact:
                        slice_ = slice_.but(reach=slice_.hi)
                    if slice_.file >= 0:
                        yield NumberedPortion(span.number, number, slice_)
            positions = []

    def slices_for(self, lane: int, lanes: int, files: Iterable[int]) -> list[Slice]:
        """One lane's part of these files."""
        partition = Partition([self.selection[file] for file in files], lanes, self.splits, share_few=True)
        return [self._as_portion(piece).slice_.but(keys=()) for piece in partition.share(lane)]

    def splits(self, shard: Shard) -> bool:
        return self.resolved_reader.splits(shard)

    def _as_portion(self, piece: Extent) -> Assigned:
        reader, size = self.resolved_reader, piece.shard.size
        keys = () if reader.seeks else (piece.random_key,)
        is_part = piece.hi - piece.lo < size
        if not reader.splits(piece.shard):
            share = Share(piece.lo, piece.hi, size, piece.turns) if is_part else None
            slice_ = Slice(file=piece.file, hi=size, share=share, keys=keys)
            return Assigned(slice_, piece._replace(lo=0, hi=size), reader)
        outer = (piece.lo, piece.hi, piece.grain) if is_part and not reader.offsets_are_bytes else None
        return Assigned(Slice(file=piece.file, lo=piece.lo, hi=piece.hi, outer=outer, keys=keys), piece, reader)

    def _assigned(self, slice_: Slice | None, random_key: int | None, epoch: int) -> Assigned:
        if slice_ is None:
            return Assigned(Slice(hi=0), Extent(Shard("", 0), 0, 0), self.resolved_reader)
        if not (self.resolved_reader.seeks or slice_.keys):
            slice_ = slice_.but(keys=(random_key,))
        piece = self.selection[slice_.file]._replace(lo=slice_.lo, hi=slice_.hi, outer=slice_.outer, epoch=epoch)
        piece = piece._replace(random_key=slice_.keys[0]) if slice_.keys else piece
        return Assigned(slice_, piece, self._reader_by_rules_1 if slice_.rules == 1 else self.resolved_reader)

    @cached_property
    def _reader_by_rules_1(self) -> Reader:
        return self.resolved_reader.following(1)

    @cached_property
    def selection(self) -> dict[int, Extent]:
        """By its number, each file that `take` and `skip` leave rows of."""
        return {piece.file: piece for piece in self.selected(self.files.shards)}

    def whole_file(self, file: int) -> Slice:
        piece = self.selection[file]
        return Slice(file=file, lo=piece.lo, hi=piece.hi)

    def _blocks(self, anchor: FilesAnchor, spans: RoundRobin) -> Iterator[Block]:
        given, limit = anchor["given"], self.found.get("limit")

        def position() -> Position:
            streams = [cursor.position() for cursor in spans.cursors.values()]
            return at(anchor | FilesAnchor(streams=streams, turn=spans.turn, live=spans.live, given=given))

        while given != limit and (rows := spans.look()):
            start, rows = position(), rows if limit is None else rows[: limit - given]
            origins = spans.look_at_origins(len(rows))
            spans.advance(len(rows))
            given += len(rows)
            yield Block(rows, origins, start, position())
        yield Block([], [], position(), position())

    def _share(self, lane: Lane, generation: int) -> list[Extent]:
        order = self.key(lane.at_cycle_start()) if self.shuffle else None
        partition = self._partitions(lane.count, lane.even, order, lane.rules, lane.epoch, generation)
        grain, key, epoch = partition.grain, self._random_key(lane), self._epoch(lane)
        share = [piece._replace(grain=grain, random_key=key, epoch=epoch) for piece in partition.share(lane.share)]
        return _shuffled(share, self.key(lane), lane.rules) if self.shuffle and lane.lap != lane.cycle else share

    def _random_key(self, lane: Lane) -> int | None:
        if not lane.rules.separates_random_numbers:
            return None
        # `take` and `skip` must cut a generator's rows at the same place in every epoch.
        return self.key(lane, lane.branch) if self.rows == (0, None) else 0

    def _epoch(self, lane: Lane) -> int:
        return lane.epoch if self.rows == (0, None) else 0

    @cached_property
    def _partitions(self) -> Callable[..., Partition]:
        """Every lane of a process needs the same one, and sorting 100,000 files takes a while."""
        return lru_cache(maxsize=8)(self._partition)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_partitions"}

    def _partition(
        self, count: int, even: bool, order: int | None, rules: Rules, epoch: int, generation: int
    ) -> Partition:
        pieces = self.pieces(epoch, generation)
        pieces = pieces if order is None else _shuffled(pieces, order, rules)
        return Partition(pieces, count, self.resolved_reader.splits, even, rules.shares_few_files)

    def pieces(self, epoch: int, generation: int) -> list[Extent]:
        """What is to be read. The arguments matter only for a version-1 state."""
        return self.selected(self.files.shards)

    def selected(self, shards: Sequence[Shard], *, whole: bool = False) -> list[Extent]:
        start, stop = ([0, 0], None) if whole else self.found.get("cuts", ([0, 0], None))
        return pieces_between(self.resolved_reader, shards, start, stop)

    def resolve(self, lanes: int) -> Node:
        if self.resolved is not None:
            return self
        shards = self.files.shards
        first = next((shard for shard in shards if shard.size), None)
        found = FilesResolved(format=self.reader.infer(first) if first else {}, rules=RULES)
        reader, node = self.reader.with_inferred(found["format"]), replace(self, resolved=found)
        node = node.with_cuts(counts_rows=lanes == 1 and not self.shuffle)
        if 0 < len(shards) < lanes and not any(map(reader.splits, shards)):
            warn(
                f"{len(shards)} files that cannot be split feed {lanes} lanes, so the lanes share each file by row, "
                f"and reading costs {lanes / len(shards):.1f} times as much. More files or fewer lanes avoid that."
            )
        return node

    def with_cuts(self, *, counts_rows: bool) -> "Files":
        """With the places of `take` and `skip`. A lane that reads all rows in order can count to the end instead."""
        found, (start, stop), shards = self.found.copy(), self.rows, self.files.shards
        found.pop("limit", None)
        if stop is not None and counts_rows:
            found["limit"], stop = stop - start, None
        if start or stop is not None:
            logger.info("Finding row %s of %s for take or skip; the state keeps it.", stop or start, self.files.root)
            first = found["cuts"][0] if "cuts" in found else locate(self.resolved_reader, shards, start)
            found["cuts"] = (first, None if stop is None else locate(self.resolved_reader, shards, stop))
            pieces = pieces_between(self.resolved_reader, shards, *found["cuts"])
            found["bytes"] = sum(piece.hi - piece.lo for piece in pieces)
        return replace(self, resolved=found)

    def estimate_length(self) -> float:
        start, stop = within((0, round(estimate_rows(self.resolved_reader, self.files.shards))), *self.rows)
        return (stop or 0) - start

    def shuffled(self, seed: int | None, streams: int) -> Node:
        files = self.files
        if self.rows == (0, None):  # `datasets` has put them in an order that depends on its version
            files = FileList(files.root, files.by_name, as_listed=files.as_listed or files.shards)
        return replace(self, files=files, shuffle=True, seed=seed, streams=streams, resolved=None)

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        return replace(self, rows=within(self.rows, start, stop), resolved=None)

    def arguments(self) -> Settings:
        order = {"seed": self.seed, "streams": self.streams} if self.shuffle else {}
        rows = {"rows": list(self.rows)} if self.rows != (0, None) else {}
        return {"format": self.reader.name, **self.reader.options(), **order, **rows}

    def metadata(self) -> Settings:
        # Rules 1 give bad records no numbers, so a ledger made under them needs them wherever some may be skipped.
        skips = {"skips": True} if self.reader.skip_bad and self.found.get("rules", 1) == 1 and self.resolved else {}
        return {"files": self.files.summary, "features": self.features, **skips}

    def explain(self, lanes: int) -> str | None:
        reader, summary = self.resolved_reader, self.files.summary
        size = f", {summary['bytes'] / 1e6:,.1f} MB in {self.files.root}" if self.files.root else ""
        lines = [f"{reader.name}: {summary['count']:,} shards{size}"]
        lines += sorted({f"  {reader.cost(shard)}" for shard in self.files.shards})
        if all(map(reader.splits, self.files.shards)):
            lines.append("  split between lanes by bytes")
        else:
            lines.append("  a shard goes whole to one lane; with fewer shards than lanes, several lanes read each")
        return "\n".join(lines)


def span_number(generation: int, number: int) -> int:
    """Tells apart, in the ledger, the spans of the lists of files that a version-1 state can have."""
    return (generation << 20) + number


def _anchor_of(position: Position) -> FilesAnchor:
    return cast(FilesAnchor | None, position["at"]) or FilesAnchor(streams=[], turn=0, given=0)


def _is_at_its_file(span: Span, place: SpanAnchor) -> bool:
    if place["piece"] >= len(span.parts):
        return False
    return basename(span.parts[place["piece"]].piece.shard) == place["file"].rpartition("/")[2]


def _shuffled(pieces: list[Extent], key: int, rules: Rules) -> list[Extent]:
    """A file's place depends on its base name, which stays the same when a file in another folder joins the source."""
    seen: Counter[str] = Counter()
    places = []
    for piece in pieces:
        name = basename(piece.shard)
        places.append(key_of(key, name, seen[name]) if seen[name] else key_of(key, name))
        seen[name] += rules.separates_equal_names
    return [pieces[index] for index in sorted(range(len(pieces)), key=places.__getitem__)]
