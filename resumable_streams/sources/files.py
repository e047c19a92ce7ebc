"""A list of shards as a source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar

from ..core.block import START, Block, Cursor, Lane, Position
from ..core.node import Description, Move, Node, RestoreContext, another_pipeline, within
from ..core.randomness import key_of
from ..core.round_robin import RoundRobin
from ..core.skips import SkipCounter
from ..errors import BadDataError, DataChangedError, LimitError, logger
from ..formats.base import RULES, Piece, Reader
from ..state.changes import files as file_changes
from ..storage.file import ReadAhead
from ..storage.settings import Shard
from .file_list import FileList
from .partition import Partition, basename
from .span_reader import SpanReader

Cut = list[int]  # a shard's index, and an offset in it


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

    @cached_property
    def _reader(self) -> Reader:
        facts = self.facts or {}
        return self.reader.knowing(facts.get("format", {})).following(facts.get("rules", 1))

    @cached_property
    def _skips(self) -> SkipCounter:
        return SkipCounter(self.files.summary["root"] or "a source")

    @property
    def weight(self) -> int:
        return int(self.files.summary["bytes"])

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        anchor = anchor or {"generation": 0, "streams": [], "turn": 0, "given": 0, "past": []}
        return self._blocks(lane, anchor, self._turns(lane, anchor))  # the downloads start now, with other lanes'

    def _turns(self, lane: Lane, anchor: dict[str, Any]) -> RoundRobin:
        deal = self._deals(lane)[anchor["generation"]]
        share = [piece._replace(grain=deal.grain) for piece in deal.share(lane.index)]
        count = min(self.streams, sum(piece.lo < piece.hi for piece in share) or min(1, len(share)))
        parts = Partition(share, max(1, count), self._reader.splits)
        self._skips.expect(lane.index, len(share), sum(piece.hi - piece.lo for piece in share))
        root, cursors = self.files.summary["root"], {}
        for number, position in enumerate(anchor["streams"] or [START] * count):
            read_ahead = ReadAhead(count, resumed=bool(anchor["streams"]))
            stream = SpanReader(self._reader, root, parts.share(number), lane, read_ahead, self._skips)
            cursors[number] = Cursor(stream.open(position), position)
        return RoundRobin(cursors, anchor["turn"])

    def _blocks(self, lane: Lane, anchor: dict[str, Any], turns: RoundRobin) -> Iterator[Block]:
        given, limit = anchor["given"], (self.facts or {}).get("limit")

        def position() -> dict[str, Any]:
            streams = [cursor.position() for cursor in turns.cursors.values()]
            return {"at": {**anchor, "streams": streams, "turn": turns.turn, "live": turns.live, "given": given}}

        while True:
            while given != limit and (rows := turns.look()):
                start, rows = position(), rows if limit is None else rows[: limit - given]
                origins = turns.look_at_origins(len(rows))
                turns.advance(len(rows))
                given += len(rows)
                yield Block(rows, origins, start, position())
            end = position()
            if anchor["generation"] + 1 == len(self._deals(lane)):
                yield Block([], [], end, end)
                return
            lane.rebuilding.disturbances += 1
            past = anchor["past"] + end["at"]["streams"]  # for their counts
            anchor = {"generation": anchor["generation"] + 1, "streams": [], "turn": 0, "past": past}
            turns = self._turns(lane, anchor)

    def _deals(self, lane: Lane) -> list[Partition]:
        history = (self.facts or {}).get("history", {})
        order = self.key(lane) if self.shuffle else None
        return self._cached_deals(lane.count, lane.even, order, history.get("epoch") == lane.epoch)

    @cached_property
    def _cached_deals(self) -> Callable[..., list[Partition]]:
        return lru_cache(maxsize=4)(self._make_deals)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cached_deals"}

    def _make_deals(self, count: int, even: bool, order: int | None, with_history: bool) -> list[Partition]:
        facts, shards = self.facts or {}, self.files.shards
        lists = file_changes.generations(facts["history"]["generations"], shards) if with_history else [list(shards)]
        start, stop = facts.get("cuts", ([0, 0], None))
        dealt = [self._between(lists[0], start, stop)]
        dealt += [self._between(later, [0, 0], None) for later in lists[1:] if self.rows[1] is None]
        for pieces in dealt if order is not None else []:
            pieces.sort(key=lambda piece: key_of(order, basename(piece.shard)))
        return [Partition(pieces, count, self._reader.splits, even) for pieces in dealt]

    def _between(self, shards: Sequence[Shard], start: Cut, stop: Cut | None) -> list[Piece]:
        pieces = [Piece(shard, 0, shard.size) for shard in shards[: stop[0] + 1 if stop else None]]
        for cut, bound, edge in ((stop, "stop", "hi"), (start, "first", "lo")):
            if cut and cut[0] < len(pieces):
                piece = pieces[cut[0]]
                by_bytes = self._reader.offsets_are_bytes and self._reader.splits(piece.shard)
                # The offset is past the file's size when its name hides that it is compressed.
                byte = min(cut[1], piece.shard.size - (edge == "lo"))
                changes: dict[str, Any] = {bound: cut[1], **({edge: max(0, byte)} if by_bytes else {})}
                pieces[cut[0]] = piece._replace(**changes)
        pieces = [piece for piece in pieces[start[0] :] if piece.stop != 0]
        return [piece for piece in pieces if piece.lo < piece.hi or self._reader.lacks_bytes(piece.shard)]

    def find_facts(self, lanes: int) -> dict[str, Any]:
        first = next((shard for shard in self.files.shards if shard.size), None)
        facts: dict[str, Any] = {"format": self.reader.learn(first) if first else {}, "rules": RULES}
        reader = self.reader.knowing(facts["format"])
        start, stop = self.rows
        if stop is not None and lanes == 1 and not self.shuffle:  # one sequence can simply count
            facts["limit"], stop = stop - start, None
        if start or stop is not None:
            logger.info(
                "Finding row %s of %s for take or skip; the state will keep it.", stop or start, self.files.root
            )
            facts["cuts"] = [self._locate(reader, start), None if stop is None else self._locate(reader, stop)]
        return facts

    def _locate(self, reader: Reader, row: int) -> Cut:
        """The cut that has `row` rows before it."""
        for index, shard in enumerate(self.files.shards if row else []):
            try:
                for offsets in reader.offsets_in(shard):
                    if row <= len(offsets):
                        return [index, offsets[row - 1] + 1]
                    row -= len(offsets)
            except BadDataError as error:
                if isinstance(error, LimitError) or not reader.skip_bad:
                    raise
                logger.warning("Counting rows for take or skip without the rest of a damaged file: %s", error)
        return [len(self.files.shards) if row else 0, 0]

    def shuffled(self, seed: int | None, streams: int) -> Node:
        files = self.files
        if self.rows == (0, None):  # `datasets` has put them in an order that depends on its version
            files = FileList(files.root, sorted(files.shards, key=lambda shard: shard.name))
        return replace(self, files=files, shuffle=True, seed=seed, streams=streams, facts=None)

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        return replace(self, rows=within(self.rows, start, stop), facts=None)

    def arguments(self) -> Description:
        order = {"seed": self.seed, "streams": self.streams} if self.shuffle else {}
        rows = {"rows": list(self.rows)} if self.rows != (0, None) else {}
        return {"format": self.reader.name, **self.reader.options(), **order, **rows}

    def metadata(self) -> Description:
        return {"files": self.files.summary, "features": self.features}

    def likeness(self, saved: Description, context: RestoreContext) -> float:
        if saved["kind"] != self.kind:
            return 0
        old, same_root = saved["files"], bool(saved["files"]["root"] == self.files.summary["root"])
        earlier = self.files.earlier(old, context.manifest)
        if old["digest"] == self.files.digest or earlier is None:
            return bool(old["digest"] == self.files.digest) + same_root / 10
        names = {shard.name for shard in self.files.shards}
        kept = sum(place is not None for place in self.files.places(earlier))
        return (kept + same_root * sum(shard.name in names for shard in earlier)) / (2 * len(earlier) + 1)

    def fit(self, saved: Description, context: RestoreContext) -> tuple[Node, Move]:
        self.compare(saved)
        facts, old = dict(saved["facts"]), saved["files"]
        if facts.get("history", {}).get("epoch") != context.epoch:
            facts.pop("history", None)
        allowed = "files" in context.allow
        rewritten = file_changes.rewritten(self.files, old["root"], self.reader.store, context) if allowed else set()
        if rewritten or not self.files.same_as(old):
            earlier = self.files.earlier(old, context.manifest)
            if earlier is None and self.files.same_as(old):
                earlier = [shard._replace(tag="") for shard in self.files.shards]
            if earlier is None or not allowed:
                raise file_changes.refusal(self.files, old, earlier, context)
            earlier = [shard._replace(tag="rewritten") if shard.name in rewritten else shard for shard in earlier]
            facts["history"] = {"epoch": context.epoch, "generations": self._history(facts, earlier, context)}
        elif self.features and saved["features"] not in (None, self.features):
            raise another_pipeline(f"the features were {saved['features']} and are {self.features} now")
        return replace(self, facts=facts), _by_stream if "history" in facts else dict

    def _history(self, facts: dict[str, Any], earlier: list[Shard], context: RestoreContext) -> file_changes.History:
        places = self.files.places(earlier)
        counted = max([-1, *(cut[0] for cut in facts.get("cuts", []) if cut and any(cut))]) + 1
        counted = len(earlier) if "limit" in facts else counted
        if places[:counted] != list(range(counted)):
            raise DataChangedError(
                f"{self.files.differences(earlier)[0]}. take or skip counts the rows of these files, and would now "
                "select others. Restore the files, or start without a state."
            )
        file_changes.log_changes(self.files, earlier)
        context.removals += places.count(None)
        context.additions += len(self.files.shards) - len(places) + places.count(None)
        history = facts.get("history", {}).get("generations", [])
        return file_changes.extended(history, earlier, places, len(self.files.shards))

    def idle_lanes(self, lanes: int) -> int:
        """How many lanes get nothing, outside a mix."""
        shards = self.files.shards
        return 0 if any(map(self._reader.splits, shards[:lanes])) else max(0, lanes - len(shards))

    def explain(self, lanes: int) -> str | None:
        reader, summary = self._reader, self.files.summary
        size = f", {summary['bytes'] / 1e6:,.1f} MB in {self.files.root}" if self.files.root else ""
        lines = [f"{reader.name}: {summary['count']:,} shards{size}"]
        lines += sorted({f"  {reader.cost(shard)}" for shard in self.files.shards})
        whole = not all(map(reader.splits, self.files.shards))
        lines.append("  a shard goes whole to one lane" if whole else "  split between lanes by bytes")
        return "\n".join(lines)


def _by_stream(position: Position) -> Position:
    """The same position with its skipped rows charged to the open files, so that each can go on by itself."""
    anchor, skip = position["at"], position.get("skip")
    if not skip:
        return position
    streams, live = list(anchor["streams"]), anchor["live"]
    for place, number in enumerate(live):
        streams[number] = {
            **streams[number],
            "skip": streams[number].get("skip", 0) + len(range(place, skip, len(live))),
        }
    turn = live[(skip - 1) % len(live)] + 1
    return {"at": {**anchor, "streams": streams, "turn": turn, "given": anchor["given"] + skip}}
