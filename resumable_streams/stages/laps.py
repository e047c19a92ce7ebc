"""The passes of `repeat` and of a mix over a source. With a limit of 2.5, the third has half of the rows.

That half is spread over the whole source. It goes by the rows' addresses, so no lane count and no change can move it.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from numbers import Real

from ..core.block import Block, Row
from ..core.digest import digest_of, exact_part
from ..core.lane import Lane
from ..core.node import Node
from ..core.position import Position
from ..ledger.origins import Numbered, Origin, is_one_row, recorded_row, source_rows
from ..randomness import GOLDEN, key_of

_WHOLE = 1 << 64


def open_lap(node: Node, lane: Lane, lap: int, limit: float | None, position: Position) -> Iterator[Block]:
    blocks = node.open(lane.on_lap(lap), position)
    if limit is None or lap + 1 <= limit:
        return blocks
    return _part_of(blocks, lane, round((limit - lap) * _WHOLE))


def _part_of(blocks: Iterator[Block], lane: Lane, bound: int) -> Iterator[Block]:
    """A row that is left out is done when the next one is handed on, so that progress sees it."""
    epoch, passed = 0 if lane.has_fixed_order else lane.epoch, list[Origin]()
    for block in blocks:
        kept: dict[int, Origin] = {}
        for index, (row, origin) in enumerate(zip(block.rows, block.origins)):
            if _draw(row, origin, epoch) < bound:
                kept[index], passed = Numbered(passed, origin, counts_inner=True) if passed else origin, []
            elif is_one_row(origin):
                passed.append(recorded_row(origin))
            else:
                lane.ledger_writer.dropped([origin])
        yield block.only(list(kept), list(kept.values()))


def _draw(row: Row, origin: Origin, epoch: int) -> int:
    """Steps of the golden ratio spread a file's rows more evenly than chance would."""
    if not is_one_row(origin):  # such as a packed row, which has no address of its own
        return key_of(epoch, digest_of(exact_part(row))) * GOLDEN % _WHOLE
    ((place, index),) = source_rows(origin)
    return (place.offsets()[index] * GOLDEN + _key_of_file(place.file, epoch)) % _WHOLE


@lru_cache(maxsize=1024)
def _key_of_file(file: str, epoch: int) -> int:
    return key_of(file.rpartition("/")[2], epoch)


def epochs_in(passes: float, limit: float | None) -> float:
    """How many times over the rows have come, after so many passes over the bytes.

    >>> epochs_in(2.5, limit=2.5)
    2.25
    """
    whole = math.floor(limit or 0)
    if limit is None or limit == whole or passes <= whole:
        return passes
    return whole + (passes - whole) * (limit - whole)


def limit_of(name: str, value: object) -> int | float:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a number above 0, and is {value!r:.60}.")
    return int(float(value)) if float(value).is_integer() else float(value)
