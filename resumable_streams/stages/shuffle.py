"""`shuffle`: slices of the files in a random order, several open at a time, and each window of rows permuted."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict, cast

import numpy as np

from ..core.arguments import optional_number, whole_number
from ..core.block import Block, Taken
from ..core.blockwise import Blockwise, Built
from ..core.config import Config
from ..core.cursor import Cursor
from ..core.lane import Lane
from ..core.node import Node, nodes_in
from ..core.position import Position
from ..core.sample import Sample
from ..core.shuffling import MemoryPart, Shuffling
from ..core.size import Size
from ..randomness import stratified_permutation
from ..sources.files.node import Files
from ..sources.indexed import Indexed
from .convert import RowByRow
from .map import Map
from .tokenize.base import Tokenize

DEFAULT_STREAMS = 10
_SLICE = 64
_FIRST_ROWS = 256  # a start or a resume hands these on before it fetches anything beyond its window


def seed_of(generator: np.random.Generator) -> int | None:
    """The seed that a generator stands for; None for one that was seeded by the system."""
    bits = copy.deepcopy(generator.bit_generator)
    entropy = getattr(bits.seed_seq, "entropy", 0)
    if isinstance(entropy, (int, np.integer)):
        if entropy >= 1 << 64:
            return None
        if entropy < 1 << 63 and str(bits.state) == str(np.random.PCG64(entropy).state):
            return int(entropy)
    return int(bits.random_raw()) >> 1


def shuffle(node: Node, seed: int | None, buffer_size: int, streams: int, slice_bytes: int | None = None) -> Node:
    buffer_size = whole_number("buffer_size", buffer_size, least=1)
    if isinstance(node, Tokenize):  # the same rows, and a resume need not tokenize the window
        return node.on(shuffle(node.parent, seed, buffer_size, streams, slice_bytes))
    streams = max(1, whole_number("max_buffer_input_shards", streams))
    slice_bytes = optional_number("slice_bytes", slice_bytes, least=0)
    node = node.shuffled(Shuffling(seed, streams, buffer_size, slice_bytes))
    if all(isinstance(each, Indexed) or works_row_by_row(each) for each in nodes_in(node)):
        return node  # already a permutation of everything
    config = ShuffleConfig(seed, buffer_size, streams, slice_bytes)
    return Shuffle(config=config, parents=(_with_window(node, buffer_size),))


def _with_window(node: Node, rows: int) -> Node:
    """Tell the files how many rows a resume needs, unless a stage between may make many rows of one."""
    if isinstance(node, Files):
        return replace(node, window=rows)
    if works_row_by_row(node):
        return replace(node, parents=(_with_window(node.parents[0], rows),))
    return node


def works_row_by_row(node: Node) -> bool:
    return isinstance(node, RowByRow) or (isinstance(node, Map) and not node.config.batched)


def keeps_each_row(node: Node) -> bool:
    """Like `works_row_by_row`, but not for a filter."""
    return isinstance(node, RowByRow) or (isinstance(node, Map) and node.one_to_one)


class ShuffleConfig(Config, frozen=True, tag="shuffle"):
    shown = ("seed", "buffer_size")
    reseeds_below = True

    seed: int | None
    buffer_size: int
    max_buffer_input_shards: int
    slice_bytes: int | None = None


class ShuffleFacts(TypedDict, total=False):
    window: int
    """Fewer rows than `buffer_size`, where a mix has divided a lane's memory among its sources."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Shuffle(Blockwise):
    depends_on_values = False

    config: ShuffleConfig

    @property
    def block_size(self) -> int:
        return cast(ShuffleFacts, self.facts or {}).get("window", self.config.buffer_size)

    def within_memory(self, part: MemoryPart) -> Node:
        facts = ShuffleFacts(window=part.rows) if part.rows < self.config.buffer_size else None
        return replace(super().within_memory(part), facts=facts)

    def split(self, rows: int, seed: int) -> tuple[Node, Node]:
        return self.on_each_part(rows, seed)

    def build(self, inputs: Taken, lane: Lane, first_row: int) -> Built:
        rows, origins = inputs
        # The open files take turns, so with 10 of them every 10th row is from the same one. The permutation keeps
        # one row of each file in every run of 10, so that each batch has its share of all.
        streams = self.config.max_buffer_input_shards
        strata = streams if len(rows) >= 10 * streams else 1
        order = stratified_permutation(self.order_key(lane, lane.identity, first_row), len(rows), strata).tolist()
        built = Built([rows[i] for i in order], [origins[i] for i in order])
        rows.clear()  # the caller keeps this list until the next window is built
        return built

    def first_size(self, lane: Lane) -> int:
        """After a change the lane must first read past up to a window of rows that are done, so it starts with less."""
        return -(-self.block_size // 2) if lane.assignments_below else self.block_size

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return self._reading_ahead(*self.open_with_parent(lane, position))

    def _reading_ahead(self, windows: Iterator[Block], parent: Cursor) -> Iterator[Block]:
        """Fill the next window as this one drains, so that no step waits for a whole window, and one is held in all."""
        handed_on = -_FIRST_ROWS
        for window in windows:
            parts = deque(window.slice(start, start + _SLICE) for start in range(0, len(window.rows), _SLICE))
            if not parts:
                yield window
            window.rows.clear()
            while parts:
                parent.read_ahead(handed_on)
                yield (part := parts.popleft())
                handed_on += len(part.rows)
            handed_on = 0

    def size(self, of_parents: Sequence[Size]) -> Size:
        return of_parents[0]

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        return of_parents[0]

    def explain(self, lanes: int) -> str | None:
        part = " (its part of the mix's memory)" if self.block_size < self.config.buffer_size else ""
        return f"shuffle: a resume reads one window of {self.block_size:,} rows a lane{part}, as a cold start does"
