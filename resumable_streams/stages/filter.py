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
from .map import Map, MapConfig, name_of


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

    def mask(self, rows: list[Row], first_row: int) -> Any:
        if self.config.batched:
            return self.call([self.to_batch(rows)], first_row, len(rows))[0]
        return self.call([dict(row) if type(row) is dict else row for row in rows], first_row, len(rows))


class _Filtering:
    """One filter in one lane."""

    def __init__(self, node: Filter, lane: Lane, *, is_resumed: bool) -> None:
        self._node, self._lane, self._asks_twice = node, lane, is_resumed

    def block(self, inputs: Taken, anchor: BlockwiseAnchor) -> Built:
        node, lane, (rows, origins) = self._node, self._lane, inputs
        if node.drops_batch(inputs):
            return Built([], None)
        mask = node.run(self._mask, inputs, lane, anchor["row"])
        if self._asks_twice:  # a set of seen texts shows in no saved block that happens to have no duplicate
            self._asks_twice = False
            if mask != node.run(self._mask, inputs, lane, anchor["row"]):
                raise other_rows(lane.index, node.config.name, "it gives other answers when it is asked again")
        lane.ledger_writer.dropped(
            origin for origin, keeps in zip(origins, mask) if type(origin) is not tuple and not keeps
        )
        return Built(list(compress(rows, mask)), list(compress(origins, mask)), shape=digest_of(mask))

    def _mask(self, rows: list[Row], first_row: int) -> bytes:
        mask = self._node.mask(rows, first_row)
        if len(mask) != len(rows):
            name = name_of(self._node.function)
            raise ResumableError(f"{name} gave {len(mask)} answers for a batch of {len(rows)} rows.")
        return bytes(map(bool, mask))
