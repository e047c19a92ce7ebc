"""Finding a deflate block's first bit and starting there, through zlib's public interface alone.

A dynamic block opens with its code tables: tens of bytes that give no output. So when a decoder that is fed in
small steps goes quiet, a block starts nearby. Each bit offset there is tried, and the one from which a fresh
decoder repeats the live decoder's output is the start.
"""

import importlib
import zlib
from functools import cache
from importlib.util import find_spec

engine = importlib.import_module("isal.isal_zlib") if find_spec("isal") else zlib  # isal is twice as fast

WINDOW = 32 << 10
ERRORS: tuple[type[Exception], ...] = (zlib.error, engine.error)

# Blocks without output, as (value, width in bits) fields. RFC 1951, sections 3.2.6 and 3.2.7.
_EMPTY_FIXED = [(0, 1), (1, 2), (0, 7)]  # 10 bits
_CODE_LENGTH_ORDER = (16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15)
_EMPTY_DYNAMIC = [  # 99 bits: the odd width reaches the alignments that fixed blocks cannot
    *[(0, 1), (2, 2), (0, 5), (1, 5), (15, 4)],  # not final, dynamic, 257 + 2 codes, 19 code lengths
    *[({18: 1, 0: 2, 1: 2}.get(symbol, 0), 3) for symbol in _CODE_LENGTH_ORDER],
    *[(0, 1), (127, 7), (0, 1), (106, 7)],  # 138 + 117 unused literals
    *[(3, 2)] * 4,  # one bit each for literal 255, end of block and both distances
    (1, 1),  # end of block
]


@cache
def _padding(bits: int) -> tuple[int, int]:
    """Empty blocks whose width is `bits` modulo 8, as (value, width)."""
    fields = list(_EMPTY_DYNAMIC) if bits % 2 else []
    while sum(width for _, width in fields) % 8 != bits:
        fields += _EMPTY_FIXED
    value = total = 0
    for field, width in fields:
        value, total = value | field << total, total + width
    return value, total


def realign(data: bytes, bit: int) -> bytes:
    """Replace the first `bit` bits by empty blocks. Nothing shifts, so stored blocks stay on byte boundaries."""
    value, width = _padding(bit)
    return (value | data[0] >> bit << width).to_bytes(width // 8 + 1, "little") + data[1:]


def inflater(window: bytes) -> "zlib._Decompress":
    """A decoder of raw deflate data that may refer back to `window`."""
    result: zlib._Decompress = engine.decompressobj(-15, zdict=window) if window else engine.decompressobj(-15)
    return result


def find_block(data: bytes, within: int, window: bytes, expected: bytes) -> int | None:
    """The bit in the first `within` bytes of `data` from which `expected` decodes."""
    for bit in reversed(range(8 * within)):
        head = int.from_bytes(data[bit // 8 : bit // 8 + 3], "little") >> bit % 8
        if head & 0b111 != 0b100 or head >> 3 & 31 > 29 or head >> 8 & 31 > 29:
            continue  # not the header of a dynamic block that has a successor
        try:
            if inflater(window).decompress(realign(data[bit // 8 :], bit % 8), len(expected)) == expected:
                return bit
        except ERRORS:
            continue
    return None
