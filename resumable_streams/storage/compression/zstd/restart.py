"""A primer: blocks that leave a new zstd decoder with the sequence tables and repeat offsets of a place in a frame.

Neither depends on literals or on the window, so a primer is the sequences of the latest blocks, with the tables written
into the first. Those may leave a repeat offset as they found it, and the decoder would then give wrong bytes without an
error. So either `_settles` proves that they replace all three, as one block of text does, or a second decoder goes
through all sequences since the offsets were last known, and `_offsets_after` reads them out.
"""

import hashlib
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..frames import DECODERS, output_of
from .blocks import MATCH_LENGTH, Header, Sections, match_block, raw_blocks, sequences_block, write_header, zeros
from .tables import table_sources, with_own_tables

_MOST_BYTES = 1 << 20
_MOST_BLOCKS = 1024
_SHORT, _LONG = (1, 4), (16, 64, 256, 1024)  # numbers of blocks to try
_SOME_OFFSETS, _OTHER_OFFSETS = (1100, 1400, 1700), (2900, 3300, 3700)
_NOISE = hashlib.shake_128().digest(4096)  # longer than those offsets, so each of them copies other bytes


class _Block(NamedTuple):
    literal_count: int
    sequences: bytes
    table_sources: list[bytes]


class Primer:
    """Follows the compressed blocks of a frame."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._blocks: deque[_Block] = deque()
        self._size = 0
        self._table_sources = [b""] * 3
        self._opening: bytes | None = b""
        """Sets the repeat offsets that held before `_blocks`. It is None while they are unknown."""

    def add(self, sections: Sections) -> None:
        if not sections.sequences:
            return
        self._table_sources = table_sources(sections.sequences, self._table_sources)
        self._blocks.append(_Block(sections.literal_count, sections.sequences, self._table_sources))
        self._size += len(sections.sequences)
        # Data that settles the offsets is expected to go on doing so, which spares it the second decoder.
        if self._too_long and self._opening is not None and not self._settling_count(_SHORT):
            self._fold()
        while self._too_long:
            self._keep(len(self._blocks) - 1, None)

    def prove(self) -> bytes | None:
        """The primer for the place after the last block, or None if there is none."""
        if count := self._settling_count(_SHORT + _LONG if self._opening is None else _SHORT):
            self._keep(count, _setting(_SOME_OFFSETS))
        else:
            self._fold()
        return None if self._opening is None else self._opening + _joined(self._blocks)

    @property
    def _too_long(self) -> bool:
        return self._size > _MOST_BYTES or len(self._blocks) > _MOST_BLOCKS

    def _settling_count(self, counts: Iterable[int]) -> int:
        """The first of these numbers of latest blocks that settles the offsets, or 0."""
        blocks = list(self._blocks)
        for count in counts:
            if _settles(self._header, _joined(blocks[-count:])):
                return min(count, len(blocks))
            if count >= len(blocks):
                break
        return 0

    def _fold(self) -> None:
        """Replace all blocks but the last, which sets the tables, by the offsets that they leave."""
        if self._opening is not None and len(self._blocks) > 1:
            older = self._opening + _joined(islice(self._blocks, len(self._blocks) - 1))
            if offsets := _offsets_after(self._header, older):
                self._keep(1, _setting(offsets))

    def _keep(self, count: int, opening: bytes | None) -> None:
        while len(self._blocks) > count:
            self._size -= len(self._blocks.popleft().sequences)
        self._opening = opening


def _joined(blocks: Iterable[_Block]) -> bytes:
    return b"".join(
        sequences_block(count, sequences if index else with_own_tables(sequences, sources))
        for index, (count, sequences, sources) in enumerate(blocks)
    )


def _setting(offsets: Iterable[int]) -> bytes:
    """Blocks that make these the third, the second and the first repeat offset."""
    return b"".join(match_block(offset + 3) for offset in offsets)


def _copies(header: Header, blocks: bytes, noise: bytes) -> list[bytes] | None:
    """What the third, the second and the first repeat offset after `blocks` copy from the end of `noise`."""
    decoder, copies = DECODERS["zstd"](), []
    try:
        deque(output_of(decoder, write_header(header.window_code) + zeros(header.window) + blocks), 0)
        for _ in range(3):  # using the third offset moves it to the front
            deque(output_of(decoder, b"".join(raw_blocks(noise))), 0)
            copies.append(b"".join(output_of(decoder, match_block(3)))[-MATCH_LENGTH:])
    except decoder.error:
        return None
    return copies


def _settles(header: Header, blocks: bytes) -> bool:
    """Whether the repeat offsets after `blocks` are the same whatever they were before."""
    copies = _copies(header, _setting(_SOME_OFFSETS) + blocks, _NOISE)
    return copies is not None and copies == _copies(header, _setting(_OTHER_OFFSETS) + blocks, _NOISE)


def _offsets_after(header: Header, blocks: bytes) -> list[int] | None:
    noise = np.random.default_rng(0).bytes(header.window)
    if (copies := _copies(header, blocks, noise)) is None:
        return None
    source = noise + b"\0"  # a match block's literal comes before its copy
    # A copy from nearer than its own length repeats itself.
    near = {(source[-offset:] * MATCH_LENGTH)[:MATCH_LENGTH]: offset for offset in range(1, MATCH_LENGTH)}
    offsets = [near.get(copy) or len(source) - source.rfind(copy) for copy in copies]
    return offsets if max(offsets) <= header.window else None
