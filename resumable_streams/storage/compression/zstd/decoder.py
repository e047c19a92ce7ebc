"""zstd, with restarts at frame starts and at checkpoints inside a long frame.

A checkpoint lies between two chunks of input. So the decoder is called in the same way after a restart as in an
unbroken run, and both lose the same bytes at damage.
"""

from collections.abc import Iterator

from ....errors import warn
from ...anchors import Restart, mark_of
from ...chunks import Chunk, Feed, LateDamage, UnusableRestart, with_sources
from ..frames import DECODERS, decode_chunk, output_of, zstd_library
from ..sealing import KEY_BYTES, sealed, window_of
from .blocks import LONGEST_HEADER, read_header
from .checksum import STATE_BYTES, RunningHash, damage_before
from .preamble import FrameHistory

CHECKPOINT_EVERY = 7 << 20
"""Compressed bytes. A checkpoint compresses a whole window, so they are as far apart as `LONGEST_GAP` allows."""
CHECKPOINT_EVERY_OUTPUT = 128 << 20
"""Decoded bytes, for data that compresses so well that decoding takes longer than fetching."""
LONGEST_GAP = 12_000_000
"""As many compressed bytes without a checkpoint give a warning."""
SMALL_FILE = LONGEST_GAP
"""A file of up to this size has no checkpoints."""
LARGEST_WINDOW = 8 << 20
"""That of level 19."""


def read_zstd(feed: Feed, restart: Restart) -> Iterator[Chunk]:
    out = restart["out"]
    if "window" in restart:
        frame = _Frame(feed, out)
        frame.enter(restart)
        yield from frame.chunks(None)
        out = frame.out
    while feed.skip_padding(0):  # zstd's own tool refuses zeros after a frame
        restart, frame = feed.restart(out), _Frame(feed, out)
        if feed.file.size > SMALL_FILE and feed.have(LONGEST_HEADER):
            frame.follow(feed.data)
        yield from frame.chunks(restart)
        out = frame.out


class _Frame:
    """Decodes one frame, and takes checkpoints in it."""

    def __init__(self, feed: Feed, out: int) -> None:
        self.feed, self.out = feed, out
        self._decoder = DECODERS["zstd"]()
        self._history: FrameHistory | None = None
        self._hash: RunningHash | None = None
        self._checksum = self._restarted = self._has_checkpoint = self._warned = False
        self._last_raw, self._last_out = feed.offset, out
        self._next_try = self._refusals = 0

    def follow(self, head: bytes) -> None:
        """Prepare for checkpoints in the frame that starts with `head`, if it can have any."""
        if (header := read_header(head)) and header.window <= LARGEST_WINDOW:
            self._history, self._checksum = FrameHistory(header), header.checksum
            self._hash = RunningHash.of() if header.checksum else None

    def enter(self, restart: Restart) -> None:
        try:
            window = window_of(restart, self.feed)
            if "hashed" in restart:
                self._hash, window = RunningHash.of(window[:STATE_BYTES]), window[STATE_BYTES:]
            preamble = zstd_library().decompress(window)
            if not (header := read_header(preamble)):
                raise UnusableRestart
            self._history = FrameHistory(header)
            self._history.add_input(preamble)
            for data in output_of(self._decoder, preamble):
                self._history.add_output(data)
        except (ValueError, self._decoder.error):
            raise UnusableRestart from None
        self._checksum, self._restarted, self._has_checkpoint = restart["checksum"], True, True

    def chunks(self, restart: Restart | None) -> Iterator[Chunk]:
        feed, decompressor, start = self.feed, self._decoder.decompressor, self.feed.offset
        while not decompressor.eof:
            if decompressor.needs_input and not restart:
                restart = self._checkpoint()
            only_checksum_left = self._has_checkpoint and self._history and self._history.ended
            late = only_checksum_left and decompressor.needs_input
            parts, damage = decode_chunk("zstd", self._decoder, feed, self._take() if decompressor.needs_input else b"")
            stop = feed.offset if decompressor.needs_input or decompressor.eof else start
            for data, _, source in with_sources(parts, start, stop):
                if self._history:
                    self._history.add_output(data)
                if self._hash:
                    self._hash.update(data)
                if restart and "window" in restart:
                    restart["first"] = mark_of(self.out, data)
                yield Chunk(data, restart, source)
                restart, self.out = None, self.out + len(data)
            if damage:
                raise LateDamage(*damage.args) if late else damage
            start = stop if parts else start
        if self._restarted and self._checksum:
            self._check(feed.take(4))

    def _check(self, checksum: bytes) -> None:
        if not (self._hash and self._hash.checksum() == checksum) and (
            found := damage_before(self.feed.file, self.feed.offset)
        ):
            raise LateDamage(*found.args)

    def _take(self) -> bytes:
        data = self.feed.take_chunk()
        if not self._history or self._history.ended:
            return data
        after = self._history.add_input(data)
        if after and self._has_checkpoint:
            # A wrong checksum would lose the output of its call, which a restarted decoder gives.
            self.feed.give_back(data[-after:])
            return data[:-after]
        return data

    def _checkpoint(self) -> Restart | None:
        feed, history = self.feed, self._history
        gap = feed.offset - self._last_raw
        if gap > LONGEST_GAP and self.out > self._last_out and not self._warned:  # a skippable frame has no output
            self._warn()
        due = gap >= CHECKPOINT_EVERY or self.out - self._last_out >= CHECKPOINT_EVERY_OUTPUT
        if not (due and history and history.has_window) or history.ended or feed.offset < self._next_try:
            return None
        if not feed.have(KEY_BYTES):
            return None
        if (preamble := history.preamble()) is None:
            # A failed proof costs more than a chunk, so each failure doubles the distance to the next try.
            self._next_try = feed.offset + min(CHECKPOINT_EVERY, CHECKPOINT_EVERY // 64 << self._refusals)
            self._refusals += 1
            return None
        self._last_raw, self._last_out, self._refusals, self._has_checkpoint = feed.offset, self.out, 0, True
        restart, window = (
            feed.restart(self.out) | Restart(checksum=self._checksum),
            zstd_library().compress(preamble, 1),
        )
        if self._hash:
            restart["hashed"], window = True, self._hash.saved() + window
        return restart | sealed(window, feed.data)

    def _warn(self) -> None:
        self._warned = True
        if self._history:
            reason = "the repeat offsets of its decoder cannot be worked out"
        else:
            reason = f"its window is larger than {LARGEST_WINDOW / 2**20:g} MiB, as with --long or --ultra"
        warn(
            f"{self.feed.file.label}: the zstd frame has no place to restart in the {LONGEST_GAP:,} bytes after byte "
            f"{self._last_raw:,}, because {reason}. A resume is exact, but decodes from that byte. To make it fast, "
            "compress the file in several frames, as pzstd does, at a level of at most 19."
        )
