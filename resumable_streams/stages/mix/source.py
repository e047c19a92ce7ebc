"""One source of `rs.mix` in one lane: its laps, and the sizes of its rows."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import repeat
from operator import itemgetter
from typing import Literal, NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt

from ...core.block import Row
from ...core.cursor import Cursor
from ...core.lane import Lane
from ...core.node import Node
from ...core.position import START
from ...core.shuffling import MemoryPart
from ...core.tapes import Tapes
from ...errors import ResumableError, logger
from ...ledger.origins import Origin, error_at
from ...randomness import Indices, key_of, permute
from ..laps import open_lap
from ..mixture import SourcePlace

_MOST_ROWS_AT_ONCE = 2048
_USUAL_TOKENS = 256
_ONES = np.ones(_MOST_ROWS_AT_ONCE, np.int64)
UNKNOWN = -math.inf
"""When a source is due whose next row has not been looked at."""
_MOST_EMPTY_ROWS = 10_000
_LAPS_LOGGED = 8  # and after those each power of 2


class Unit(NamedTuple):
    """What the weights of a mix count."""

    by: Literal["rows", "tokens"]
    column: str

    def tokens_in(self, rows: Sequence[Row]) -> list[int]:
        """For each row, up to the first that has no column of tokens and needs one."""
        try:
            return list(map(len, map(itemgetter(self.column), rows)))
        except (KeyError, TypeError, IndexError):
            with suppress(TypeError):  # for a row that is no dict
                if self.by == "rows" and not any(map(dict.__contains__, rows, repeat(self.column))):
                    return [0] * len(rows)
            counts = [self._tokens_in(row) for row in rows]
        if self.by == "tokens":
            counts = counts[: counts.index(None)]
        return [count or 0 for count in counts]

    def _tokens_in(self, row: Row) -> int | None:
        try:
            return len(row[self.column])
        except (KeyError, TypeError, IndexError):
            return None

    def check(self, name: str, row: Row, origin: Origin) -> None:
        if self.by == "rows":
            return
        if not isinstance(row, Mapping):
            problem = f"gives a {type(row).__name__}. Give dicts, or arrays of tokens as tokens.reshape(-1, n) does"
        elif self.column not in row:
            problem = f"has only {list(row)}. Tokenize it, or pass column= to rs.mix"
        elif self._tokens_in(row) is None or (len(row[self.column]) and np.ndim(row[self.column][0])):
            problem = f"has {row[self.column]!r:.60} there. It must be a flat list"
        else:
            return
        raise error_at(origin, f"the mix counts tokens in this column, and source {name!r} {problem}.", self.column)


def tokens_in(row: Row, column: str) -> int:
    """0 for a row without that column."""
    return Unit("rows", column).tokens_in([row])[0]


class _SinceFormat3(TypedDict, total=False):
    row: int
    """How many rows it has given in this lap, by which a tape knows the place."""
    waits: bool
    """Whether it has not been due yet. Its first turn is then that of a row of the usual size."""
    next: int
    """The size of its next row, so that a resume need not open it before that is due."""


class SourceAnchor(SourcePlace, _SinceFormat3):
    ahead: float
    """How far it was ahead of its share when the weights last changed, plus what it has given since."""
    has_given: bool
    """Whether it has given a row, or a token, in this lap."""


@lru_cache(maxsize=256)
def check_source(name: str, node: Node, unit: Unit) -> None:
    """Raise unless the whole source has something to give. One lane cannot tell that from its share."""
    with closing(Lane()) as lane:
        cursor = node.on_scratch().within_memory(MemoryPart(rows=1, streams=1)).cursor(lane)
        for _ in range(_MOST_EMPTY_ROWS):
            if not cursor.ready():
                break
            (row,), (origin,) = cursor.take(1)
            unit.check(name, row, origin)
            if unit.by == "rows" or unit.tokens_in([row])[0]:
                return
    found = "no rows" if unit.by == "rows" else f"no tokens in {unit.column!r} (in up to {_MOST_EMPTY_ROWS:,} rows)"
    raise ResumableError(f"Source {name!r} of the mix has {found}. Check its files and filters, or leave it out.")


class MixSource:
    def __init__(
        self,
        name: str,
        node: Node,
        unit: Unit,
        max_epochs: float | None,
        counter: str,
        lane: Lane,
        anchor: SourceAnchor,
        *,
        is_among_many: bool,
        tapes: Tapes | None,
    ) -> None:
        self.name, self._node, self._unit, self._max_epochs, self.counter = name, node, unit, max_epochs, counter
        self._lane, self._position, self._lap = lane, anchor["position"], anchor["lap"]
        self.ahead, self._has_given = anchor["ahead"], anchor["has_given"]
        self.has_left = anchor["closed"] or not self._may_read(self._lap)
        self.waits, self._next, self._is_among_many = anchor.get("waits", False), anchor.get("next"), is_among_many
        self._cursor: Cursor | None = None
        self._tapes, self._row = tapes, anchor.get("row", 0)
        self._empty_laps, self._wanted, self.has_looked = 0, 2, False
        self._rows: list[Row] = []
        self.tokens: Indices = np.zeros(0, np.int64)
        self.sizes = self.tokens
        """Of the rows that `look` found, in the unit of the mix."""
        # A row is due when the source's share reaches this far into it. Over the lanes that is the middle, so long
        # rows are neither early nor late, and it differs between them, or all would draw the same source at once.
        place = permute(key_of(name, lane.carryover.changes), np.array([lane.index]), lane.count)[0]
        self._phase = (int(place) + 0.5) / lane.count

    def anchor(self) -> SourceAnchor:
        position = self._cursor.position() if self._cursor else self._position
        anchor = SourceAnchor(
            position=position, lap=self._lap, closed=self.has_left, ahead=self.ahead, has_given=self._has_given
        )
        if self._row:
            anchor["row"] = self._row
        if self.waits:
            anchor["waits"] = True
        elif self._is_among_many and self._next is not None:
            anchor["next"] = self._next
        return anchor

    @property
    def is_open(self) -> bool:
        return self._cursor is not None

    def rebuild_for_the_ledger(self) -> None:
        """A lane that must find out what it had handed on needs the blocks in hand of all its sources."""
        if self._lane.ledger_writer.recovering and self._next is not None and not self.has_left:
            self.open().ready()

    def next_due(self, weight: float) -> float:
        """The first of `due`, without a look."""
        size = (_USUAL_TOKENS if self._unit.by == "tokens" else 1) if self.waits else self._next
        return UNKNOWN if size is None else (self.ahead + self._phase * size) / weight

    def open(self) -> Cursor:
        if self._cursor is None:
            open_there = partial(open_lap, self._node, self._lane, self._lap, self._max_epochs, self._position)
            if self._tapes:
                own, may_divide = (self._lane.route.branches[-1], self._lap), not self._node.has_fixed_rows
                blocks = self._tapes.blocks(own, self._row, open_there, may_divide=may_divide)
            else:
                blocks = open_there()
            self._cursor = Cursor(blocks, self._position)
        return self._cursor

    def look(self) -> bool:
        """Find the next rows, on a new lap if need be. False if the source leaves the mix instead."""
        self.waits = False
        while not self.open().ready():
            self._end_lap()
            if self.has_left:
                return False
        cursor = self.open()
        self._rows = cursor.look(self._wanted)
        tokens = self._unit.tokens_in(self._rows)
        self.tokens = np.array(tokens, np.int64) if any(tokens) else np.zeros(len(tokens), np.int64)
        if not (self.has_looked and len(self.tokens)):
            self._unit.check(self.name, self._rows[0], cursor.look_at_origins(1)[0])
            self.has_looked = True
        self.sizes = self.tokens if self._unit.by == "tokens" else _ONES[: len(self.tokens)]
        self._next = int(self.sizes[0])
        if not (self._has_given or self._next):
            check_source(self.name, self._node, self._unit)
        return True

    def due(self, weight: float) -> npt.NDArray[np.float64]:
        """For each row that `look` found: how much the mix will have given, since its weights changed, at its turn."""
        self._ahead_before = np.concatenate(([self.ahead], self.sizes)).cumsum()
        return np.asarray((self._ahead_before[:-1] + self._phase * self.sizes) / weight)

    def take(self, count: int) -> tuple[Sequence[Row], Sequence[Origin]]:
        """The first `count` of the rows that `due` was asked about."""
        cursor = self.open()
        origins = cursor.look_at_origins(count)
        cursor.advance(count)
        self._row += count
        self._has_given = self._has_given or bool(self.sizes[:count].any())
        self.ahead = float(self._ahead_before[count])
        self._wanted = min(_MOST_ROWS_AT_ONCE, max(2 * count + 2, self._wanted * 7 // 8))
        self._next = int(self.sizes[count]) if count < len(self.sizes) else None
        return self._rows, origins

    def _may_read(self, lap: int) -> bool:
        return self._max_epochs is None or lap < self._max_epochs

    def _end_lap(self) -> None:
        lane, lap = self._lane, self._lap
        self._position, self._cursor = self.open().position(), None
        self._empty_laps = 0 if self._has_given else self._empty_laps + 1
        if not self._has_given and lap not in lane.laps_under_way:
            check_source(self.name, self._node, self._unit)
        self.has_left = not self._may_read(lap + 1) or lane.is_source_empty(lap, self._empty_laps)
        is_notable = self.has_left or lap < _LAPS_LOGGED or not lap & lap + 1
        if lane.index == 0 and is_notable and lane.route.on_lap(lap) not in lane.logged:
            lane.logged.add(lane.route.on_lap(lap))
            next_step = "leaves the mix" if self.has_left else "starts again"
            logger.warning("Source %r has ended its epoch %d in lane 0, and %s.", self.name, lap + 1, next_step)
        if not self.has_left:
            self._position, self._lap, self._row, self._has_given = START, lap + 1, 0, False
