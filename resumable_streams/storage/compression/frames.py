"""Decoding frames of zstd, bz2, xz and lz4. The last three can restart only where a frame begins."""

import importlib
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple, Protocol

from ...errors import ResumableError
from ..anchors import Restart
from ..chunks import Chunk, Damage, Feed, with_sources

_MOST_OUTPUT = 256 << 10
_MOST_PARTS = 32
_NO_MEMORY = re.compile("not enough memory|allocation_failed")  # zstd and lz4 raise no MemoryError


class _Decompressor(Protocol):
    """The interface of `bz2.BZ2Decompressor`, which the other three share."""

    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes | None: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class Decoder(NamedTuple):
    decompressor: _Decompressor
    error: type[Exception]
    """What it raises for corrupt data."""


def zstd_library() -> ModuleType:
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _zstd() -> Decoder:
    zstd = zstd_library()
    return Decoder(zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}), zstd.ZstdError)


def _bz2() -> Decoder:
    import bz2

    return Decoder(bz2.BZ2Decompressor(), OSError)


def _xz() -> Decoder:
    import lzma

    return Decoder(lzma.LZMADecompressor(), lzma.LZMAError)


def _lz4() -> Decoder:
    try:
        import lz4.frame
    except ImportError:
        raise ResumableError("Reading lz4 files needs the lz4 package: pip install lz4") from None
    return Decoder(lz4.frame.LZ4FrameDecompressor(), RuntimeError)


DECODERS: dict[str, Callable[[], Decoder]] = {"zstd": _zstd, "bz2": _bz2, "xz": _xz, "lz4": _lz4}


def read_frames(codec: str, feed: Feed, out: int) -> Iterator[Chunk]:
    while feed.skip_padding(0) if codec == "lz4" else feed.skip_padding():  # lz4's own tool refuses zeros
        restart: Restart | None = feed.restart(out)
        decoder, start = DECODERS[codec](), feed.offset
        while not decoder.decompressor.eof:
            compressed = feed.take_chunk() if decoder.decompressor.needs_input else b""
            parts, damage = decode_chunk(codec, decoder, feed, compressed)
            stop = feed.offset if decoder.decompressor.needs_input or decoder.decompressor.eof else start
            for chunk in with_sources(parts, start, stop):
                yield chunk._replace(restart=restart)
                restart, out = None, out + len(chunk.data)
            if damage:
                raise damage
            start = stop if parts else start


def decode_chunk(codec: str, decoder: Decoder, feed: Feed, compressed: bytes) -> tuple[list[bytes], Damage | None]:
    """The output of one chunk of input, up to a bounded size, and the damage that ends it."""
    decompressor, corrupt = decoder
    parts: list[bytes] = []
    while len(parts) < _MOST_PARTS:
        try:
            data, compressed = decompressor.decompress(compressed, _MOST_OUTPUT), b""
        except corrupt as error:
            if _NO_MEMORY.search(str(error)):
                raise MemoryError(str(error)) from error
            return parts, Damage(f"the {codec} data is corrupt ({error})")
        if data:
            parts.append(data)
        if decompressor.eof:
            feed.give_back(decompressor.unused_data or b"")
        if decompressor.eof or decompressor.needs_input:
            break
    return parts, None


def output_of(decoder: Decoder, data: bytes) -> Iterator[bytes]:
    """All that `data` decodes to, in parts of a bounded size."""
    decompressor = decoder.decompressor
    yield decompressor.decompress(data, _MOST_OUTPUT)
    while not (decompressor.needs_input or decompressor.eof):
        yield decompressor.decompress(b"", _MOST_OUTPUT)
