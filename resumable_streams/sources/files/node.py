"""A list of shards as a source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import ClassVar, TypedDict, cast

from ...core.block import Block, Row, resume
from ...core.cursor import Cursor
from ...core.description import Settings
from ...core.lane import Lane
from ...core.node import Node, within
from ...core.position import START, Position, at
from ...core.round_robin import RoundRobin
from ...errors import StateMismatchError, logger, warn
from ...formats.base import RULES, InferredFormat, Reader
from ...formats.skips import SkipCounter
from ...ledger.assignments import READ, Assignment, in_order
from ...ledger.slices import Slice, SliceId
from ...storage.file import ReadAhead
from ..base import Divisible
from .anchor import FilesAnchor, anchor_of, span_number
from .corpus import Corpus
from .counting import Cut, estimate_rows, locate
from .file_list import FileList
from .span_reader import Span, SpanAnchor, SpanReader, unread_in
from .version1 import Generation, History, generations_in, with_later_generations


class FilesResolved(TypedDict, total=False):
    format: InferredFormat
    rules: int
    limit: int
    """For `take` on one lane, which can simply count its rows."""
    cuts: tuple[Cut, Cut | None]
    """For `take` and `skip` otherwise: where the selected rows begin and end."""
    bytes: int
    """The size of what lies between the cuts, for progress."""
    history: History


@dataclass(frozen=True, kw_only=True, eq=False)
class Files(Divisible):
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

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.files, self.resolved_reader, *self.found.get("cuts", ()))

    @property
    def total(self) -> int:
        return self.corpus.size

    @property
    def is_shuffled(self) -> bool:
        return self.shuffle

    @property
    def span_count(self) -> int:
        return self.streams

    def can_cut(self, slice_: Slice) -> bool:
        is_compressed = bool(slice_.place and slice_.place.get("codec"))  # although its name does not say so
        return self.corpus.splits(slice_) and not is_compressed

    def arranged(self, slices: list[Slice], order: int | None) -> list[Slice]:
        places = {file: place for place, file in enumerate(in_order({each.file for each in slices}, order))}
        return sorted(slices, key=lambda each: places[each.file])

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor, generations = anchor_of(position), len(self._generations(lane))
        if generations > 1:
            read = partial(self._open_spans, lane)
            blocks = with_later_generations(read(anchor), anchor, generations, lane, read)
        else:
            blocks = self._open_spans(lane, anchor, self.window and self.window + position.get("skip", 0))
        return resume(blocks, position, lane)

    def _open_spans(self, lane: Lane, anchor: FilesAnchor, rows_needed: int = 0) -> Iterator[Block]:
        """Not a generator, so that the downloads of all lanes start together, when they are opened."""
        spans = self._spans(lane, anchor.get("generation", 0))
        sizes = [each.size for span in spans for each in span.slices]
        self._skips.expect(lane.index, len(sizes), sum(sizes))
        rows_each = -(-rows_needed // max(1, len(anchor.get("live", spans))))
        cursors = {}
        for number, (span, position) in enumerate(zip(spans, anchor["streams"] or [START] * len(spans))):
            lane.open_files.add(read_ahead := ReadAhead(len(spans), resumed=bool(anchor["streams"])))
            blocks = SpanReader(span, lane, read_ahead, self._skips).open(position, rows_each)
            cursors[number] = Cursor(blocks, position)
        return self._blocks(anchor, RoundRobin(cursors, anchor["turn"]))

    def own_assignment(self, lane: Lane) -> Assignment:
        return self._share_of(self.corpus, lane)

    def _share_of(self, corpus: Corpus, lane: Lane) -> Assignment:
        order = self.key(lane.at_cycle_start()) if self.shuffle else None
        partition = corpus.partition(lane.count, lane.even, order, lane.rules)
        share = partition.share(lane.share)
        if self.shuffle and lane.lap != lane.cycle:
            share = corpus.shuffled(share, self.key(lane), lane.rules)
        return Assignment(spans=[list(span) for span in corpus.spans(share, self.streams, partition.grain)])

    def _spans(self, lane: Lane, generation: int) -> list[Span]:
        corpus = self._generations(lane)[generation].corpus
        spans = self.spans(lane) if corpus is self.corpus else self._share_of(corpus, lane).slices(self.whole_file)
        if not corpus.reader.seeks:  # a user's code makes the rows, and may draw random numbers
            keys = (self._random_key(lane),)
            spans = [[each if each.keys or each is READ else each.but(keys=keys) for each in span] for span in spans]
        epoch = lane.epoch if self.rows == (0, None) else 0
        return [Span(span_number(generation, number), span, corpus, epoch) for number, span in enumerate(spans)]

    def _generations(self, lane: Lane) -> list[Generation]:
        """The lists of files that the lane reads, one after another. Only a version-1 state can have several."""
        if "history" not in self.found or self.found["history"]["epoch"] != lane.epoch or lane.assignment:
            return [Generation(self.corpus, range(len(self.files.shards)))]
        wants_new_rows = self.rows[1] is None
        return self._history if wants_new_rows else self._history[:1]

    @cached_property
    def _history(self) -> list[Generation]:
        return generations_in(self.found["history"], self.corpus)

    def unread(self, lane: Lane, position: Position) -> Iterator[tuple[SliceId, Slice]]:
        if not self.files.shards:
            return
        anchor, generations = anchor_of(position), self._generations(lane)
        positions = anchor["streams"]
        # These count a take's bytes in another way, so a file that they have begun is not cut again.
        is_inexact = "limit" in self.found or (self.rows[1] is not None and self.found.get("rules", 1) == 1)
        for generation in range(anchor.get("generation", 0), len(generations)):
            spans, present_numbers = self._spans(lane, generation), generations[generation].present_numbers
            for span, in_span in zip(spans, positions or [START] * len(spans)):
                place = cast(SpanAnchor | None, in_span["at"])
                if place and "file" in place and (len(spans) != len(positions) or not _is_at_its_file(span, place)):
                    raise StateMismatchError(
                        f"{place['file']} is not where the saved run had it, so its source is read in another way now. "
                        "Load the state with that source as it was, and change it at a later checkpoint."
                    )
                for number, slice_ in unread_in(span.corpus, span.slices, place):
                    if is_inexact:
                        slice_ = slice_.but(reach=slice_.hi)
                    if (file := present_numbers[slice_.file]) is not None:
                        yield SliceId(lane.route, span.number, number), slice_.but(file=file)
            positions = []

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

    def _random_key(self, lane: Lane) -> int | None:
        if not lane.rules.separates_random_numbers:
            return None
        # `take` and `skip` must cut a generator's rows at the same place in every epoch.
        return self.key(lane, lane.branch) if self.rows == (0, None) else 0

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
            found["bytes"] = Corpus(self.files, self.resolved_reader, *found["cuts"]).size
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


def _is_at_its_file(span: Span, place: SpanAnchor) -> bool:
    if place["piece"] >= len(span.slices):
        return False
    return span.corpus.base_name(span.slices[place["piece"]]) == place["file"].rpartition("/")[2]
