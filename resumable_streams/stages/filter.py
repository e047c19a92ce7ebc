"""`filter`, with the arguments of `datasets`."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

from ..core.block import Row, Taken
from ..core.blockwise import Builder, Built
from ..core.digest import digest_of
from ..core.lane import Lane
from ..core.position import BlockwiseAnchor, Position
from ..core.rebuilding import other_rows
from ..errors import ResumableError
from ..ledger.origins import Numbered, Origin, is_one_row, recorded_row
from ..randomness import noting_draws
from .map import Map, MapConfig, name_of

_FIRST_WATCHED, _WATCHED_EVERY = 4, 512  # blocks
_MOST_WAITING = 100_000  # rows


class FilterConfig(MapConfig, frozen=True, tag="filter"):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class Filter(Map):
    config: FilterConfig

    @property
    def one_to_one(self) -> bool:
        return False

    def builder(self, lane: Lane, position: Position) -> Builder:
        return _Filtering(self, lane, is_resumed="of" in position and lane.rebuilding.checks_functions).block

    def block_key(self, lane: Lane, first_row: int) -> int:
        return self.order_key(lane, lane.identity, first_row)

    def mask(self, rows: list[Row], first_row: int) -> Any:
        if self.config.batched:
            return self.call([self.to_batch(rows)], first_row, len(rows))[0]
        return self.call([dict(row) if type(row) is dict else row for row in rows], first_row, len(rows))


class _Filtering:
    """One filter in one lane."""

    def __init__(self, node: Filter, lane: Lane, *, is_resumed: bool) -> None:
        self._node, self._lane, self._asks_twice = node, lane, is_resumed
        self._dropped: list[Origin] = []
        """Those that wait for the next row that is kept."""

    def block(self, inputs: Taken, anchor: BlockwiseAnchor) -> Built:
        node, lane, (rows, origins) = self._node, self._lane, inputs
        if node.drops_batch(inputs):
            return Built([], None)
        mask = self._first_answers(inputs, anchor)
        if self._asks_twice:  # a set of seen texts shows in no saved block that happens to have no duplicate
            self._asks_twice = False
            if mask != node.run(self._mask, inputs, lane, anchor["row"]):
                raise other_rows(lane.index, node.config.name, "it gives other answers when it is asked again")
        if set(map(type, origins)) != {tuple}:
            lane.ledger_writer.dropped(origin for origin, keeps in zip(origins, mask) if not keeps)
        kept = self._with_dropped(origins, mask) if "draws" in anchor else list(compress(origins, mask))
        return Built(list(compress(rows, mask)), kept, shape=digest_of(mask))

    def _first_answers(self, inputs: Taken, anchor: BlockwiseAnchor) -> bytes:
        """Looking for draws costs as much as a block of a plain filter, so only some blocks do."""
        number = anchor["row"] // len(inputs.rows)
        if "draws" in anchor or (number > _FIRST_WATCHED and number % _WATCHED_EVERY):
            return self._node.run(self._mask, inputs, self._lane, anchor["row"])
        with noting_draws() as draws:
            mask = self._node.run(self._mask, inputs, self._lane, anchor["row"])
        if draws.seen:
            anchor["draws"] = True
        return mask

    def _with_dropped(self, origins: list[Origin], mask: bytes) -> list[Origin]:
        """A dropped row is done when the next kept one is. Else each change would give it another draw."""
        kept: list[Origin] = []
        for origin, keeps in zip(origins, mask):
            if keeps:
                kept.append(Numbered(self._dropped, origin, True) if self._dropped else origin)
                self._dropped = []
            elif is_one_row(origin) and len(self._dropped) < _MOST_WAITING:
                self._dropped.append(recorded_row(origin))
        return kept

    def _mask(self, rows: list[Row], first_row: int) -> bytes:
        mask = self._node.mask(rows, first_row)
        if len(mask) != len(rows):
            name = name_of(self._node.function)
            raise ResumableError(f"{name} gave {len(mask)} answers for a batch of {len(rows)} rows.")
        return bytes(map(bool, mask))
