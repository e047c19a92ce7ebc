"""A list of shards as a source."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import cast

from ...core.block import Block, Row, resume
from ...core.cursor import Cursor
from ...core.lane import Lane
from ...core.node import Node, cannot_split
from ...core.position import START, Mark, Position, at
from ...core.progress import Measure, Measures
from ...core.round_robin import RoundRobin
from ...core.sample import Budget, Sample
from ...core.shuffling import MemoryPart, Shuffling
from ...core.size import Size, within
from ...errors import ResumableError, logger, warn
from ...formats.base import RULES, Reader, Shape, stand_in_reader
from ...formats.skips import SkipCounter
from ...ledger.assignments import READ, Assignment, in_order
from ...ledger.origins import Address
from ...ledger.slices import Slice, SliceId
from ...ledger.turns import Hand, Turns
from ...randomness import key_of, uniform
from ...storage.file import ReadAhead
from ...storage.settings import protocol_of
from ..base import NOT_SHUFFLED, Rest, Source, UnreadPass
from ..config import ALL_ROWS, Rows
from ..fetching import Fetcher
from .anchor import FilesAnchor, anchor_of, files_open_at, in_spans, span_number
from .by_bytes import ByBytes, Clock
from .by_use import rows_by_use
from .config import FilesConfig
from .corpus import Corpus, FilesFacts
from .counting import estimate_rows, locate
from .fetching import Decoding, FilesFetcher
from .file_list import SAME_FOLDER, FileList
from .hold_out import Split, counts_of
from .merging import blocks_by_bytes, blocks_in_turn
from .mixing import mixing_of
from .samples import rewritten_files, samples_of
from .sampling import sample_files
from .slicing import shape_of, slice_size
from .span import Span
from .span_reader import SpanAnchor, SpanReader
from .unread import unread_in
from .version1 import Generation, generations_in, skips_by_span, with_later_generations

_SMALLEST_STRIPE, _FEWEST_STRIPES, _MOST_STRIPES = 1 << 20, 2, 1024  # for each lane
_SAME_NAMES_AND_SIZES = 0.99
"""The `overlap` of files in another place that have other content. A true copy has 1."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Files(Source):
    config: FilesConfig
    files: FileList
    reader: Reader
    """With the options that the user gave. `corpus.reader` also has what was inferred."""
    window: int = 0
    """The rows in a window of the shuffle above, which a resume fetches at once. It changes no row."""
    shuffling: Shuffling | None = None
    """What the shuffle above asks for. It is None in a run that keeps the order of format 2, which has no slices."""
    most_streams: int | None = None
    """What a mix allows it of a lane's memory."""
    decoding: Decoding | None = field(default=None, repr=False)
    """For `fetch`: turns the reader's whole rows into those of `datasets`. In a plan, a stage above does that."""

    @classmethod
    def of(cls, files: FileList, reader: Reader, features: str | None = None) -> "Files":
        config = FilesConfig(format=reader.name, options=reader.options(), summary=files.summary, features=features)
        return cls(config=config.but(transcoded=reader.transcodes), files=files, reader=reader)

    @property
    def found(self) -> FilesFacts:
        return cast(FilesFacts, self.facts or {})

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
        return Corpus(self.config, self.files, self.reader, self.found)

    @property
    def total(self) -> int:
        return self.corpus.size

    @cached_property
    def data_size(self) -> int:
        return self.found.get("bytes", self.config.summary["bytes"])

    @property
    def span_count(self) -> int:
        return self.found.get("streams") or self.config.most_open

    @property
    def slice_bytes(self) -> int:
        return self.found.get("slice_bytes", 0)

    def can_cut(self, slice_: Slice) -> bool:
        is_compressed = bool(slice_.place and slice_.place.get("codec"))  # although its name does not say so
        return self.corpus.splits(slice_) and not is_compressed

    def arranged(self, slices: list[Slice], order: int | None) -> list[Slice]:
        if self.slice_bytes:
            return sorted(slices, key=lambda each: key_of(order, each.file, each.lo))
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
        sizes, turns = [each.size for span in spans for each in span.listed], spans[0].turns if spans else Turns([])
        self._skips.expect(lane.index, len(sizes) + turns.length, sum(sizes) + sum(each.size for each in turns.hands))
        rows_each = -(-rows_needed // max(1, len(anchor.get("live", spans))))
        slice_bytes = self.slice_bytes or max((each.order.size // each.order.count for each in turns.hands), default=0)
        cursors, phase = {}, uniform(0, lane.index)
        for number, (span, position) in enumerate(zip(spans, anchor["streams"] or [START] * len(spans))):
            lane.open_files.add(read_ahead := ReadAhead(len(spans), resumed=bool(anchor["streams"])))
            clock = Clock(slice_bytes, (number + phase) / len(spans)) if slice_bytes else None
            blocks = SpanReader(span, lane, read_ahead, self._skips, clock).open(position, rows_each)
            cursors[number] = Cursor(map(self._marked, blocks) if self.exclusions else blocks, position)
        if slice_bytes:
            return blocks_by_bytes(anchor, ByBytes(cursors))
        return blocks_in_turn(anchor, RoundRobin(cursors, anchor["turn"]), self.found.get("limit"))

    def _marked(self, block: Block) -> Block:
        if block.rows:
            self.exclusions.mark(block.origins.place)
        return block

    def own_assignment(self, lane: Lane) -> Assignment:
        if self.slice_bytes:
            key = self.order_key(lane.at_cycle_start())
            order = self.corpus.order(key, self.slice_bytes, lane.count, lane.even)
            if self.order_key(lane) != key:
                order = order.but(lap=(self.order_key(lane), lane.count))
        elif lane.stripes and self._splits and self.total >= _FEWEST_STRIPES * _SMALLEST_STRIPE * lane.count:
            stripe = max(_SMALLEST_STRIPE, self.total // lane.count // _MOST_STRIPES)
            order = self.corpus.order(None, stripe, lane.count, lane.even)
        else:
            return self._share_of(self.corpus, lane)
        hand = Hand(order=order, lanes=lane.count, number=lane.share)
        return Assignment(spans=[[] for _ in range(min(self.span_count, hand.length))], hands=(hand,))

    @cached_property
    def _splits(self) -> bool:
        """Whether slices from all over it can be read."""
        return not self.config.is_held_out and all(map(self.corpus.splits, self.corpus.whole_files.values()))

    def _share_of(self, corpus: Corpus, lane: Lane) -> Assignment:
        order = self.order_key(lane.at_cycle_start()) if self.is_shuffled else None
        partition = corpus.partition(lane.count, lane.even, order, lane.rules)
        share = partition.share(lane.share)
        if self.is_shuffled and lane.lap != lane.cycle:
            share = corpus.shuffled(share, self.order_key(lane), lane.rules)
        return Assignment(spans=[list(span) for span in corpus.spans(share, self.span_count, partition.grain)])

    def _spans(self, lane: Lane, generation: int) -> list[Span]:
        corpus = self._generations(lane)[generation].corpus
        assignment = self.assignment(lane) if corpus is self.corpus else self._share_of(corpus, lane)
        spans, turns = assignment.slices(self.whole_file), Turns(assignment.hands)
        if not corpus.reader.seeks:  # a user's code makes the rows, and may draw random numbers
            keys = (self._random_key(lane),)
            spans = [[each if each.keys or each is READ else each.but(keys=keys) for each in span] for span in spans]
        epoch = lane.epoch if self.config.rows == ALL_ROWS and not lane.has_fixed_order else 0
        numbered = enumerate(spans, span_number(generation, 0))
        return [Span(number, span, corpus, epoch, turns, len(spans)) for number, span in numbered]

    def _generations(self, lane: Lane) -> list[Generation]:
        """The lists of files that the lane reads, one after another. Only a version-1 state can have several."""
        if "history" not in self.found or self.found["history"]["epoch"] != lane.epoch or lane.assignment:
            return [Generation(self.corpus, range(len(self.files.shards)))]
        wants_new_rows = self.config.rows[1] is None
        return self._history if wants_new_rows else self._history[:1]

    @cached_property
    def _history(self) -> list[Generation]:
        return generations_in(self.corpus)

    def unread(self, lane: Lane, position: Position, begun: Mapping[int, int]) -> Rest:
        rest = Rest([], [])
        if not self.files.shards:
            return rest
        anchor, generations = anchor_of(position), self._generations(lane)
        positions = anchor["streams"]
        # These count a take's bytes in another way, so a file that they have begun is not cut again.
        is_inexact = "limit" in self.found or (self.config.rows[1] is not None and self.found.get("rules", 1) == 1)
        for generation in range(anchor.get("generation", 0), len(generations)):
            spans, present_numbers = self._spans(lane, generation), generations[generation].present_numbers
            slices, hands = unread_in(spans, positions, begun)
            for span, number, slice_ in slices:
                if (file := present_numbers[slice_.file]) is not None:
                    slice_ = slice_.but(file=file, reach=slice_.hi if is_inexact else slice_.reach)
                    rest.slices.append((SliceId(lane.route, span, number), slice_))
            rest.hands.extend(hands)
            positions = []
        return rest

    def _random_key(self, lane: Lane) -> int | None:
        if not lane.rules.separates_random_numbers:
            return None
        # `take` and `skip` must cut a generator's rows at the same place in every epoch.
        return self.key(lane, lane.branch) if self.config.rows == ALL_ROWS and not lane.has_fixed_order else 0

    def marks(self, anchor: FilesAnchor) -> Mapping[int, Mark]:
        first = span_number(anchor.get("generation", 0), 0)
        places = (cast(SpanAnchor | None, each["at"]) for each in anchor["streams"])
        return {span: Mark(at["piece"], at.get("row", 0)) for span, at in enumerate(places, first) if at}

    def measures(self, position: Position) -> Measures:
        measures: dict[Measure, float] = defaultdict(float)
        measures["skipped"], measures["rows"] = position.get("skip", 0), anchor_of(position)["given"]
        for in_span in in_spans(position):
            measures["skipped"] += in_span.get("skip", 0)
            if anchor := cast(SpanAnchor | None, in_span["at"]):
                measures["rows"] -= in_span.get("skip", 0)  # they are in "given", and beyond the mark
                measures["read"] += anchor["read"]
                measures["bad_rows"] += anchor["bad_rows"]
                measures["bad_files"] += anchor["bad_files"]
        return measures

    def open_files(self, position: Position) -> list[SpanAnchor]:
        return files_open_at(position)

    def rows_passed(self, position: Position) -> int:
        return sum(each.get("skip", 0) for each in [position, *anchor_of(position)["streams"]])

    def file_by_file(self, position: Position) -> Position:
        if "turn" not in anchor_of(position):  # only rows that come in turn tell which file each is from
            return position
        anchor = anchor_of(skips_by_span(position))
        return at(anchor | FilesAnchor(streams=[{**each, "changed": True} for each in anchor["streams"]]))

    def resolve(self, lanes: int) -> Node:
        if self.facts is not None:
            return self._with_places()._with_slices(lanes)._with_samples()
        shards = self.files.shards
        first = next((shard for shard in shards if shard.size), None)
        node = replace(self, facts=FilesFacts(format=self.reader.infer(first) if first else {}, rules=RULES))
        node = node._with_cuts(counts_rows=lanes == 1 and not self.is_shuffled)._with_places()
        if 0 < len(shards) < lanes and not any(map(node.corpus.reader.splits, shards)):
            warn(
                f"{len(shards)} files that cannot be split feed {lanes} lanes, so the lanes share each file by row, "
                f"and reading costs {lanes / len(shards):.1f} times as much. More files or fewer lanes avoid that."
            )
        return node._with_slices(lanes)._with_samples()

    def _with_places(self) -> "Files":
        """Those of its hold-outs. The places of an earlier list of files stay."""
        if not self.config.splits:
            return self
        held = [counts_of(self.files, split, number) for number, split in enumerate(self.config.splits)]
        for counts, earlier in zip(held, self.found.get("held", ())):
            counts.update({key: max(count, counts.get(key, 0)) for key, count in earlier.items()})
        node = replace(self, facts=self.found | FilesFacts(held=held))
        return replace(node, facts=node.found | FilesFacts(bytes=node.total)) if self.config.is_held_out else node

    def _with_slices(self, lanes: int) -> "Files":
        if not self.shuffling or "slice_bytes" in self.found:
            return self
        found, shards = self.found | FilesFacts(slice_bytes=0), self.files.shards
        if self.most_streams and self.most_streams < self.shuffling.streams:
            found["streams"] = self.most_streams
        if self.total and self._splits and self.shuffling.slice_bytes != 0:
            if "shape" not in found:
                found["shape"] = shape_of(self.corpus.reader, shards)
            if shape := found["shape"]:
                files, resharded = sum(bool(shard.size) for shard in shards), "row_groups" in self.config.options
                size = slice_size(Shape._make(shape), self.shuffling, files, self.total, lanes, resharded=resharded)
                found["slice_bytes"] = size
        return replace(self, facts=found)

    def within_memory(self, part: MemoryPart) -> Node:
        if not self.shuffling:
            return self
        shuffling = self.shuffling._replace(window=min(self.shuffling.window, part.rows))
        return replace(self, shuffling=shuffling, window=min(self.window, part.rows), most_streams=part.streams)

    def _with_samples(self) -> "Files":
        if "samples" in self.found or not (samples := samples_of(self.corpus)):
            return self
        return replace(self, facts=self.found | FilesFacts(samples=samples))

    def _with_cuts(self, *, counts_rows: bool) -> "Files":
        """With the places of `take` and `skip`. A lane that reads all rows in order can count to the end instead."""
        found, (start, stop) = self.found.copy(), self.config.rows
        reader, shards = self.corpus.reader, self.files.shards
        found.pop("limit", None)
        if stop is not None and counts_rows:
            found["limit"], stop = stop - start, None
        if start or stop is not None:
            logger.info("Finding row %s of %s for take or skip; the state keeps it.", stop or start, self.files.root)
            first = found["cuts"][0] if "cuts" in found else locate(reader, shards, start)
            found["cuts"] = (first, None if stop is None else locate(reader, shards, stop))
            found["bytes"] = replace(self.corpus, facts=found).size
        return replace(self, facts=found)

    def measured_size(self) -> Size:
        return Size(estimate_rows(self.corpus.reader, self.files.shards)).selected(*self._rows_by_count)

    @property
    def _rows_by_count(self) -> Rows:
        """A range with about as many of the files' rows as it has."""
        rows = [split.rows for split in self.config.splits]
        if not rows:
            return self.config.rows
        return (sum(rows[:-1]), sum(rows)) if self.config.is_held_out else (sum(rows), None)

    def sample(self, budget: Budget) -> Sample:
        if self.config.splits and self.reader.seeks and self.config.summary["bytes"] <= budget.sampled:
            with closing(Lane()) as lane:  # places overlap in a small source, and only reading tells how much
                rows, _ = self.cursor(lane).take(int(budget.rows))
            if len(rows) < budget.rows:
                return Sample.of([(rows, 1)], 1)
        return sample_files(self.corpus.uncut(), budget).selected(*self._rows_by_count)

    def fetcher(self) -> Fetcher:
        return FilesFetcher(self.corpus, self.decoding)

    def rows_by_use(self, passes: Sequence[UnreadPass], *, seen: bool) -> Iterator[tuple[Address, Row]]:
        if self.config.is_held_out:
            raise ResumableError("seen and unseen are for the stream that was trained on, and this is a hold-out.")
        node = replace(self._with_cuts(counts_rows=False) if "limit" in self.found else self, window=0)
        fetcher, open_lane = FilesFetcher(node.corpus, self.decoding), partial(node.open, position=START)
        return rows_by_use(node.corpus, fetcher, open_lane, passes, seen=seen)

    def shuffled(self, shuffling: Shuffling) -> Node:
        files = self.files
        if self.config.rows == ALL_ROWS:  # `datasets` has put them in an order that depends on its version
            files = FileList(files.root, files.by_name, as_listed=files.as_listed or files.shards)
        config = self.config.but(summary=files.summary, seed=shuffling.seed, streams=shuffling.streams)
        return replace(self, config=config, files=files, facts=None, shuffling=shuffling)

    def split(self, rows: int, seed: int) -> tuple[Node, Node]:
        if self.config.rows != ALL_ROWS or self.config.is_held_out:
            raise cannot_split("a hold-out (split train again)" if self.config.is_held_out else "take or skip")
        config = self.config.but(splits=(*self.config.splits, Split(rows, seed)))
        return replace(self, config=config), replace(self, config=config.but(is_held_out=True))

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        if self.config.splits:
            return None
        return replace(self, config=self.config.but(rows=within(self.config.rows, start, stop)), facts=None)

    @classmethod
    def stand_in(cls, config: FilesConfig, parents: tuple[Node, ...]) -> Node:
        return cls(config=config, files=FileList(config.summary["root"], []), reader=stand_in_reader(config.format))

    def with_files(self, files: FileList, reader: Reader) -> Source:
        return replace(self, files=files, reader=reader)

    def with_facts_of(self, saved: Node) -> Node:
        return self._with_facts(cast(FilesFacts, saved.facts))

    def after_change(self, saved: Node, *, present_rules: bool) -> Node:
        facts = cast(Files, saved).corpus.lasting_facts
        facts.pop("samples", None)  # the files may have other numbers now
        facts.pop("slice_bytes", None)
        facts.pop("streams", None)
        if present_rules:
            facts["rules"] = RULES
        node = self._with_facts(facts)
        return node._with_cuts(counts_rows=False) if "limit" in facts else node

    def _with_facts(self, facts: FilesFacts) -> "Files":
        skips = self.reader.skip_bad and facts.get("rules", 1) == 1
        return replace(self, config=self.config.but(skips=skips), facts=facts)

    def overlap(self, saved: Source, manifest: Mapping[str, str]) -> float:
        if not isinstance(saved, Files):
            return 0.0
        shared = self.files.overlap(saved.config.summary, manifest)
        if shared == 1 and rewritten_files(saved.found.get("samples", ()), self.corpus, range(len(self.files.shards))):
            shared = _SAME_NAMES_AND_SIZES
        return shared if saved.config.format == self.config.format or shared > SAME_FOLDER else 0.0

    def may_be(self, saved: Source, *, is_listed: bool) -> bool:
        if not isinstance(saved, Files) or saved.config.format != self.config.format:
            return False
        return not is_listed or saved.config.summary["root"] == self.config.summary["root"]

    def mixing(self, lanes: int) -> str:
        return mixing_of(self.corpus, self.shuffling, self.span_count, lanes) if self.is_shuffled else NOT_SHUFFLED

    def explain(self, lanes: int) -> str | None:
        reader, summary = self.corpus.reader, self.files.summary
        size = f", {summary['bytes'] / 1e6:,.1f} MB in {self.files.root}" if self.files.root else ""
        lines = [f"{reader.name}: {summary['count']:,} shards{size}"]
        lines += sorted({f"  {reader.cost(shard)}" for shard in self.files.shards})
        if (cache := reader.store.cache) and protocol_of(self.files.root) != "file":
            count = sum(bool(shard.version) for shard in self.files.shards) if reader.seeks else 0
            lines.append(f"  {count:,} of them can be cached in {cache.folder}")
        if self.is_shuffled:
            lines.append(f"  {self.mixing(lanes)}")
        if all(map(reader.splits, self.files.shards)):
            lines.append("  split between lanes by bytes")
        else:
            lines.append("  a shard goes whole to one lane; with fewer shards than lanes, several lanes read each")
        return "\n".join(lines)
