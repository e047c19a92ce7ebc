"""Reading on from a state in which the first release had recorded a change of files.

That release kept the partition that the epoch began with. Files that were gone or changed stayed in it as empty places,
and new or changed ones formed a later generation with a partition of its own. The history lists each generation as runs
[first, stop) of the present file list and as {"name", "size"} for the empty places.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict, cast

from ...core.block import Block
from ...core.lane import Lane
from ...core.position import Position, at
from ...formats.base import Extent
from ...sources.files.node import Files, FilesAnchor, FilesResolved
from ...sources.files.span_reader import GONE
from ...storage.settings import Shard


class GoneFile(TypedDict):
    name: str
    size: int


Entry = int | GoneFile  # an index into the present list, or an empty place
Generation = list[list[int] | GoneFile]


class History(TypedDict):
    epoch: int
    generations: list[Generation]


class ChangedResolved(FilesResolved, total=False):
    history: History


@dataclass(frozen=True, kw_only=True, eq=False)
class ChangedFiles(Files):
    """Reads one generation after another, in the epoch in which the files changed."""

    def _generations(self, epoch: int) -> list[Generation]:
        history = cast(ChangedResolved, self.found)["history"]
        return history["generations"] if history["epoch"] == epoch else [[[0, len(self.files.shards)]]]

    def pieces(self, epoch: int, generation: int) -> list[Extent]:
        entries = _expand(self._generations(epoch)[generation])
        pieces = self.selected([_shard_at(entry, self.files.shards) for entry in entries], whole=generation > 0)
        return [piece._replace(file=entry if isinstance(entry := entries[piece.file], int) else -1) for piece in pieces]

    def generations(self, lane: Lane) -> int:
        wants_new_rows = self.rows[1] is None and not lane.assignment
        return len(self._generations(lane.epoch)) if wants_new_rows else 1

    def read(self, lane: Lane, anchor: FilesAnchor) -> Iterator[Block]:
        return self._with_later_generations(lane, anchor, super().read(lane, anchor))

    def _with_later_generations(self, lane: Lane, anchor: FilesAnchor, blocks: Iterator[Block]) -> Iterator[Block]:
        for generation in range(anchor.get("generation", 0) + 1, self.generations(lane)):
            end = at(anchor)
            for block in blocks:
                end = block.end
                if block.rows:
                    yield block
            lane.rebuilding.disturbances += 1
            last = cast(FilesAnchor, end["at"])
            past = last.get("past", []) + last["streams"]  # kept for their counts of bytes and damage
            anchor = FilesAnchor(generation=generation, streams=[], turn=0, given=last["given"], past=past)
            blocks = super().read(lane, anchor)
        yield from blocks


def skips_by_span(position: Position) -> Position:
    """Split the lane's skip count among its open files, so that each file can resume without the others."""
    if not (skip := position.get("skip")):
        return position
    anchor = cast(FilesAnchor, position["at"])
    streams, live = [each.copy() for each in anchor["streams"]], anchor["live"]
    for place, number in enumerate(live):
        streams[number]["skip"] = streams[number].get("skip", 0) + len(range(place, skip, len(live)))
    turn = live[(skip - 1) % len(live)] + 1
    moved = at(anchor | FilesAnchor(streams=streams, turn=turn, given=anchor["given"] + skip))
    return {**moved, "bad": position["bad"]} if "bad" in position else moved


def _shard_at(item: Entry, shards: Sequence[Shard]) -> Shard:
    return shards[item] if isinstance(item, int) else Shard(item["name"], item["size"], recipe=GONE)


def _expand(generation: Generation) -> list[Entry]:
    entries: list[Entry] = []
    for item in generation:
        entries += range(*item) if isinstance(item, list) else [item]
    return entries
