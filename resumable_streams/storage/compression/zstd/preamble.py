"""Bringing a new zstd decoder to a place inside a frame, through the decoder's public interface alone.

A block takes four things from the blocks before it: the window of output, a Huffman table, three tables for its
sequences, and three repeat offsets. Only the window depends on the output, and raw blocks change nothing else. So a new
decoder is given a preamble, whose output is thrown away, and then the rest of the real frame:

    header | a window of zeros | primer | the last Huffman table | the real window, as raw blocks

The primer (`restart.py`) sets the sequence tables and the repeat offsets.
"""

from collections import deque

from ..frames import DECODERS, output_of
from .blocks import COMPRESSED, RAW, BlockHeader, Header, block, raw_blocks, read_sections, write_header, zeros
from .restart import Primer


class FrameHistory:
    """Follows a frame's input and output, and keeps what a preamble needs."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.ended = False
        """Whether the last block has been seen."""
        self._header_left = header.length
        self._partial = b""  # the start of a block
        self._huffman = b""
        self._primer = Primer(header)
        self._output: deque[bytes] = deque()
        self._output_bytes = self._total_output = 0

    def add_input(self, data: bytes) -> int:
        """Gives the number of bytes at the end of `data` that come after the last block."""
        skipped = min(self._header_left, len(data))
        self._header_left -= skipped
        data, at = self._partial + data[skipped:], 0
        while not self.ended and (stop := at + (head := BlockHeader.read(data, at)).length) <= len(data):
            if head.kind == COMPRESSED:
                sections = read_sections(data[at + 3 : stop])
                self._huffman = sections.huffman_literals or self._huffman
                self._primer.add(sections)
            at, self.ended = stop, head.last
        self._partial = b"" if self.ended else data[at:]
        return len(data) - at if self.ended else 0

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
        """The preamble for the place that the decoder has reached, once it has given all its output."""
        if (primer := self._primer.prove()) is None:
            return None
        header = self.header
        lead = zeros(header.window) + primer + (block(COMPRESSED, self._huffman + b"\0") if self._huffman else b"")
        decoder, content_size = DECODERS["zstd"](), header.content_size
        try:
            lead_size = sum(map(len, output_of(decoder, write_header(header.window_code) + lead)))
        except decoder.error:
            return None
        if content_size is not None:
            if content_size < self._total_output:
                return None
            # The decoder compares this size at the frame's end, so a resume meets the same damage there.
            content_size += lead_size + header.window - self._total_output
        oldest, *later = self._output
        window = [oldest[self._output_bytes - header.window :], *later]
        blocks = (part for data in window for part in raw_blocks(data))
        return b"".join([write_header(header.window_code, content_size), lead, *blocks, self._open_block()])

    def _open_block(self) -> bytes:
        head = BlockHeader.read(self._partial, 0)
        if len(self._partial) < 3 or head.kind != RAW:
            return self._partial
        # A decoder passes the bytes of a raw block on as they come, so those are in the window already.
        return head._replace(size=head.length - len(self._partial)).write()
