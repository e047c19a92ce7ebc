"""Bringing a new zstd decoder to a place inside a frame, through the decoder's public interface alone.

A block takes four things from the blocks before it: the window of output, a Huffman table, three tables for its
sequences, and three repeat offsets. Only the window depends on the output, and raw blocks change nothing else. So a new
decoder is given a preamble, whose output is thrown away, and then the rest of the real frame:

    header | a window of zeros | primer | the last Huffman table | the real window, as raw blocks

The primer is the sequences of the latest blocks, from one that brings all three tables. It may leave a repeat offset
as it found it, and the decoder would then give wrong bytes without an error. `_settles` proves that it does not.
"""

import hashlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from .frames import DECODERS, MOST_OUTPUT, Decoder
from .zstd_blocks import (
    COMPRESSED,
    LARGEST_BLOCK,
    RAW,
    BlockHeader,
    Header,
    block,
    match_block,
    read_sections,
    sequences_block,
    write_header,
    zeros,
)

_MOST_PRIMER_BYTES = 1 << 20
_MOST_PRIMER_BLOCKS = 256
_SOME_OFFSETS = b"".join(map(match_block, (1100, 1400, 1700)))
_OTHER_OFFSETS = b"".join(map(match_block, (2900, 3300, 3700)))
# Copies noise from each repeat offset in turn, since using the third moves it to the front. The noise is longer than
# the offsets above, so each of them copies other bytes.
_SHOW_OFFSETS = (block(RAW, hashlib.shake_128().digest(4096)) + match_block(3)) * 3


class _Sequences(NamedTuple):
    block: bytes
    own_tables: bool


class FrameHistory:
    """Follows a frame's input and output, and keeps what a preamble needs."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.ended = False
        """Whether the last block has been seen."""
        self._header_left = header.length
        self._partial = b""  # the start of a block
        self._huffman = b""
        self._sequences: deque[_Sequences] = deque()
        self._sequence_bytes, self._has_all_sequences = 0, True
        self._output: deque[bytes] = deque()
        self._output_bytes = self._total_output = 0

    def add_input(self, data: bytes) -> int:
        """Gives the number of bytes at the end of `data` that come after the last block."""
        skipped = min(self._header_left, len(data))
        self._header_left -= skipped
        data, at = self._partial + data[skipped:], 0
        while not self.ended and (stop := at + (head := BlockHeader.read(data, at)).length) <= len(data):
            if head.kind == COMPRESSED:
                self._add_block(data[at + 3 : stop])
            at, self.ended = stop, head.last
        self._partial = b"" if self.ended else data[at:]
        return len(data) - at if self.ended else 0

    def _add_block(self, body: bytes) -> None:
        sections = read_sections(body)
        self._huffman = sections.huffman_literals or self._huffman
        if sections.sequences:
            kept = sequences_block(sections.literal_count, sections.sequences)
            self._sequences.append(_Sequences(kept, sections.own_tables))
            self._sequence_bytes += len(kept)
        while self._sequence_bytes > _MOST_PRIMER_BYTES or len(self._sequences) > _MOST_PRIMER_BLOCKS:
            self._sequence_bytes -= len(self._sequences.popleft().block)
            self._has_all_sequences = False

    def add_output(self, data: bytes) -> None:
        self._output.append(data)
        self._output_bytes += len(data)
        self._total_output += len(data)
        while self._output_bytes - len(self._output[0]) >= self.header.window:
            self._output_bytes -= len(self._output.popleft())

    @property
    def has_window(self) -> bool:
        return self._output_bytes >= self.header.window

    def preamble(self) -> bytes | None:
        """The preamble for the place that the decoder has reached, which must have given all the output that it can."""
        if (primer := self._primer()) is None:
            return None
        header = self.header
        lead = zeros(header.window) + primer + (block(COMPRESSED, self._huffman + b"\0") if self._huffman else b"")
        content_size = None
        if header.content_size is not None:
            # The decoder compares this size at the frame's end, so a resume meets the same damage there.
            trial = _trial(write_header(header.window_code) + lead)
            if trial is None or header.content_size < self._total_output:
                return None
            content_size = trial.size + header.window + header.content_size - self._total_output
        parts = [write_header(header.window_code, content_size), lead, *self._window_blocks(), self._open_block()]
        return b"".join(parts)

    def _primer(self) -> bytes | None:
        """A short primer that is proved. Each one that is tried has at least four times the blocks of the last."""
        blocks, tried = [each.block for each in self._sequences], 0
        for count, first in enumerate(reversed(self._sequences), 1):
            if first.own_tables and count >= 4 * tried:
                primer, tried = b"".join(blocks[-count:]), count
                if _settles(self.header, primer):
                    return _SOME_OFFSETS + primer
        return b"".join(blocks) if self._has_all_sequences else None

    def _window_blocks(self) -> Iterator[bytes | memoryview]:
        excess = self._output_bytes - self.header.window
        for data in map(memoryview, self._output):
            for at in range(excess, len(data), LARGEST_BLOCK):
                part = data[at : at + LARGEST_BLOCK]
                yield from (BlockHeader(RAW, len(part)).write(), part)
            excess = 0

    def _open_block(self) -> bytes:
        head = BlockHeader.read(self._partial, 0)
        if len(self._partial) < 3 or head.kind != RAW:
            return self._partial
        # A decoder passes the bytes of a raw block on as they come, so those are in the window already.
        return head._replace(size=head.length - len(self._partial)).write()


def output_of(decoder: Decoder, data: bytes) -> Iterator[bytes]:
    decompressor = decoder.decompressor
    yield decompressor.decompress(data, MOST_OUTPUT)
    while not (decompressor.needs_input or decompressor.eof):
        yield decompressor.decompress(b"", MOST_OUTPUT)


class _Trial(NamedTuple):
    size: int
    offsets: bytes
    """Bytes that depend on the repeat offsets at the end."""


def _trial(data: bytes) -> _Trial | None:
    decoder = DECODERS["zstd"]()
    try:
        return _Trial(sum(map(len, output_of(decoder, data))), b"".join(output_of(decoder, _SHOW_OFFSETS)))
    except decoder.error:
        return None


def _settles(header: Header, primer: bytes) -> bool:
    """Whether the repeat offsets after `primer` are the same whatever they were before it."""
    opening = write_header(header.window_code) + zeros(header.window)
    result = _trial(opening + _SOME_OFFSETS + primer)
    return result is not None and result == _trial(opening + _OTHER_OFFSETS + primer)
