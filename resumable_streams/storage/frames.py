"""zstd, bz2, xz and lz4: these can restart only where a frame begins."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import ResumableError
from .chunks import Chunk, Damage, Feed, Restart

_MOST_OUTPUT = 256 << 10


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})


def _bz2() -> Any:
    import bz2

    return bz2.BZ2Decompressor()


def _xz() -> Any:
    import lzma

    return lzma.LZMADecompressor()


def _lz4() -> Any:
    try:
        import lz4.frame
    except ImportError:
        raise ResumableError("Reading lz4 files needs the lz4 package: pip install lz4") from None
    return lz4.frame.LZ4FrameDecompressor()


DECODERS: dict[str, Callable[[], Any]] = {"zstd": _zstd, "bz2": _bz2, "xz": _xz, "lz4": _lz4}


def read_frames(codec: str, feed: Feed, out: int) -> Iterator[Chunk]:
    while feed.skip_padding():
        restart: Restart | None = feed.restart(out)
        decoder = DECODERS[codec]()
        while not decoder.eof:
            compressed = feed.take_chunk() if decoder.needs_input else b""
            try:
                data = decoder.decompress(compressed, _MOST_OUTPUT)
            except Exception as error:  # each library has a class of its own
                raise Damage(f"the {codec} data is corrupt ({error})") from None
            if data:
                yield Chunk(data, restart)
                restart, out = None, out + len(data)
        feed.give_back(decoder.unused_data or b"")
