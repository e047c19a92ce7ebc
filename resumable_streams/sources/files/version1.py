"""Reading on from a state in which format 1 had recorded a change of files.

That format kept the partition that the epoch began with. Files that were gone or changed stayed in it as empty places,
and new or changed ones formed a later generation with a partition of its own. The history lists each generation as runs
[first, stop) of the present file list and as {"name", "size"} for the empty places.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from ...core.block import Block
from ...core.lane import Lane
from ...core.position import Position, at
from ...storage.settings import Shard
from .anchor import FilesAnchor
from .corpus import Corpus
from .file_list import FileList
from .span_reader import GONE


class Generation(NamedTuple):
    corpus: Corpus
    present_numbers: Sequence[int | None]
    """For each of its files: the number in the source's present list, or None for an empty place."""


def generations_in(present: Corpus) -> list[Generation]:
    generations: list[Generation] = []
    for items in present.facts["history"]["generations"]:
        shards: list[Shard] = []
        numbers: list[int | None] = []
        for item in items:
            if isinstance(item, list):
                shards += present.files.shards[item[0] : item[1]]
                numbers += range(*item)
            else:
                shards.append(Shard(item["name"], item["size"], recipe=GONE))
                numbers.append(None)
        corpus = replace(present, files=FileList(present.files.root, shards))
        if generations:  # `take` and `skip` counted only the first
            corpus = corpus.uncut()
        generations.append(Generation(corpus, numbers))
    return generations


def with_later_generations(
    blocks: Iterator[Block], anchor: FilesAnchor, count: int, lane: Lane, read: Callable[[FilesAnchor], Iterator[Block]]
) -> Iterator[Block]:
    """`blocks` are those after `anchor`, in one of `count` generations."""
    for generation in range(anchor.get("generation", 0) + 1, count):
        end = at(anchor)
        for block in blocks:
            end = block.end
            if block.rows:
                yield block
        lane.rebuilding.disturbances += 1
        last = cast(FilesAnchor, end["at"])
        past = last.get("past", []) + last["streams"]  # kept for their counts of bytes and damage
        anchor = FilesAnchor(generation=generation, streams=[], turn=0, given=last["given"], past=past)
        blocks = read(anchor)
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
