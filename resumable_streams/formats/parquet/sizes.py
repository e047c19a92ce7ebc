"""How large a column chunk is when it is decoded, told without decoding it."""

from collections.abc import Callable

import pyarrow as pa

from ...storage.chunks import Damage
from .footer import ColumnChunk
from .pages import dictionary_header

_HEADER_BYTES = 256
# The entries of a dictionary this small are not looked at: 4,096 rows of the longest take at most 32 MiB.
_SMALL_DICTIONARY = 8 << 10
# The longest entry is seldom the most used. If it is, the chunk is this many times as large as reckoned.
_SKEW = 8


def decoded_size(chunk: ColumnChunk, first_bytes: Callable[[int], bytes]) -> int:
    """About how many bytes the chunk takes in Arrow. A dictionary or a run stores a repeated value only once."""
    if chunk.width:
        return max(chunk.decoded_size, chunk.values * chunk.width)
    return max(chunk.decoded_size, chunk.values * _entry_size(chunk, first_bytes))


def _entry_size(chunk: ColumnChunk, first_bytes: Callable[[int], bytes]) -> int:
    """What to reckon for each value of a column of strings or bytes, by its dictionary."""
    try:
        header = dictionary_header(first_bytes(_HEADER_BYTES), chunk)
    except Damage:  # the reading reports it
        return 0
    if not header or not header.entries:
        return 0
    mean = header.decoded_size // header.entries
    repeats = 4 * chunk.values * mean > 5 * chunk.decoded_size
    if not repeats or header.decoded_size <= _SMALL_DICTIONARY:
        return mean
    page = first_bytes(header.stop)[header.start :]
    try:
        if chunk.codec != "UNCOMPRESSED":
            codec = "lz4_raw" if chunk.codec == "LZ4" else chunk.codec
            page = pa.decompress(page, header.decoded_size, codec, asbytes=True)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError):  # damage, or a codec that only the Parquet reader has
        return mean
    return max(mean, _longest_entry(page) // _SKEW)


def _longest_entry(page: bytes) -> int:
    """Each entry is its length in four bytes, and then its bytes."""
    at = longest = 0
    while at + longest < len(page):
        length = int.from_bytes(page[at : at + 4], "little")
        at, longest = at + 4 + length, max(longest, length)
    return min(longest, len(page))
