"""zstd, bz2, xz and lz4: these can restart only where a frame begins."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from ..errors import ResumableError
from .anchors import Restart
from .chunks import Chunk, Damage, Feed

_MOST_OUTPUT = 256 << 10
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


class _Decoder(NamedTuple):
    decompressor: _Decompressor
    error: type[Exception]
    """What it raises for corrupt data."""


def _zstd() -> _Decoder:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return _Decoder(zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}), zstd.ZstdError)


def _bz2() -> _Decoder:
    import bz2

    return _Decoder(bz2.BZ2Decompressor(), OSError)


def _xz() -> _Decoder:
    import lzma

    return _Decoder(lzma.LZMADecompressor(), lzma.LZMAError)


def _lz4() -> _Decoder:
    try:
        import lz4.frame
    except ImportError:
        raise ResumableError("Reading lz4 files needs the lz4 package: pip install lz4") from None
    return _Decoder(lz4.frame.LZ4FrameDecompressor(), RuntimeError)


DECODERS: dict[str, Callable[[], _Decoder]] = {"zstd": _zstd, "bz2": _bz2, "xz": _xz, "lz4": _lz4}
_NEVER_PADDED = ("zstd", "lz4")  # their own tools refuse zeros after a frame


def read_frames(codec: str, feed: Feed, out: int) -> Iterator[Chunk]:
    while feed.skip_padding(0) if codec in _NEVER_PADDED else feed.skip_padding():
        restart: Restart | None = feed.restart(out)
        decoder, corrupt = DECODERS[codec]()
        while not decoder.eof:
            compressed = feed.take_chunk() if decoder.needs_input else b""
            try:
                data = decoder.decompress(compressed, _MOST_OUTPUT)
            except corrupt as error:
                if _NO_MEMORY.search(str(error)):
                    raise MemoryError(str(error)) from error
                raise Damage(f"the {codec} data is corrupt ({error})") from None
            if data:
                yield Chunk(data, restart)
                restart, out = None, out + len(data)
        feed.give_back(decoder.unused_data or b"")
