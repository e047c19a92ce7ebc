"""A map-style dataset as a source. Lanes take its indices in turn, so the global order is the same on any number."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypedDict, cast

import numpy as np

from ..core.block import Block, Row
from ..core.description import Settings
from ..core.lane import Lane
from ..core.node import Node, within
from ..core.origins import OriginsInFile, Place
from ..core.position import Position, at
from ..core.randomness import permute, seeded

_AT_ONCE = 1024  # indices permuted
_BATCH = 32  # rows fetched from a plain table
_NO_FILE = Place()


class IndexedAnchor(TypedDict):
    read: int
    """How many items the lane has given."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Indexed(Node):
    kind: ClassVar[str] = "indexed"

    dataset: Any
    items: int
    plain: bool = False
    """Whether it is a table that runs no code of the user's and gives the same rows in batches as singly."""
    rows: tuple[int, int | None] = (0, None)
    shuffle: bool = False
    seed: int | None = None

    @property
    def length(self) -> int:
        start, stop = within((0, self.items), *self.rows)
        return (stop or 0) - start

    def estimate_length(self) -> float:
        return self.length

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        done, step = _count(position), _BATCH if self.plain else 1
        size = len(range(lane.share, self.length, lane.count))
        while done < size:
            places = np.arange(done, min(size, done + _AT_ONCE))
            if self.shuffle and lane.lap != lane.cycle:  # a share keeps its items through a cycle, in a new order
                places = permute(self.key(lane, lane.share), places, size)
            indices = lane.share + lane.count * places
            if self.shuffle:
                indices = permute(self.key(lane.at_cycle_start()), indices, self.length)
            chosen = (indices + self.rows[0]).tolist()
            for start in range(0, len(chosen), step):
                rows = self._load(part := chosen[start : start + step], lane)
                yield Block(
                    rows,
                    OriginsInFile(_NO_FILE, part.copy, range(len(part))),
                    _position(done),
                    _position(done + len(rows)),
                )
                done += len(rows)

    def _load(self, indices: list[int], lane: Lane) -> list[Row]:
        if self.plain:
            rows: list[Row] = self.dataset.__getitems__(indices)
        else:
            with seeded(self.key(lane, indices[0]) ^ lane.branch, lane.rules.numpy_as_usual):
                item = self.dataset[indices[0]]
            rows = [dict(item) if type(item) is dict else item]  # later stages may change it, and it may be stored
        return rows

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        done = _count(position)
        count = min(count, len(range(lane.share, self.length, lane.count)) - done)
        return _position(done + count), count

    def shuffled(self, seed: int | None, streams: int) -> Node:
        return replace(self, shuffle=True, seed=seed)

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        return replace(self, rows=within(self.rows, start, stop))

    def arguments(self) -> Settings:
        return {"items": self.items, "rows": list(self.rows), **({"seed": self.seed} if self.shuffle else {})}

    def explain(self, lanes: int) -> str | None:
        return f"map-style source of {self.length:,} items: the state is a count, and no passed item is loaded"


def _position(done: int) -> Position:
    return at(IndexedAnchor(read=done))


def _count(position: Position) -> int:
    anchor = cast(IndexedAnchor | None, position["at"])
    return (anchor["read"] if anchor else 0) + position.get("skip", 0)
