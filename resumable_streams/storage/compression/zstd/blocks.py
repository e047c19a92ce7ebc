"""Reading and writing the headers of zstd frames and blocks. RFC 8878, section 3.1.1."""

from collections.abc import Iterator
from typing import NamedTuple

RAW, RLE, COMPRESSED = range(3)
LARGEST_BLOCK = 128 << 10
LONGEST_HEADER = 18
MATCH_LENGTH = 34
_MAGIC = b"\x28\xb5\x2f\xfd"
_ONE_BLOCK_WINDOW = 7 << 3


class Header(NamedTuple):
    length: int
    window_code: int
    content_size: int | None
    checksum: bool

    @property
    def window(self) -> int:
        """How far back in the output a block may refer."""
        return (8 + (self.window_code & 7)) << (7 + (self.window_code >> 3))


def read_header(data: bytes) -> Header | None:
    """None for a skippable frame, one that needs a dictionary, one whose window is all its content, and damage."""
    if len(data) < LONGEST_HEADER or not data.startswith(_MAGIC) or data[4] & 0x20:
        return None
    flags = data[4]
    size_at = 6 + (0, 1, 2, 4)[flags & 3]
    if any(data[6:size_at]):
        return None
    width = (0, 2, 4, 8)[flags >> 6]
    content_size = None
    if width:
        content_size = _number(data, size_at, width) + (256 if width == 2 else 0)
    # A smaller window would also limit the size of the blocks that are written here.
    return Header(size_at + width, max(data[5], _ONE_BLOCK_WINDOW), content_size, bool(flags & 4))


def write_header(window_code: int, content_size: int | None = None) -> bytes:
    """The header of a frame without a checksum."""
    if content_size is None:
        return _MAGIC + bytes([0, window_code])
    return _MAGIC + bytes([3 << 6, window_code]) + content_size.to_bytes(8, "little")


class BlockHeader(NamedTuple):
    kind: int
    size: int
    last: bool = False

    @classmethod
    def read(cls, data: bytes, at: int) -> "BlockHeader":
        value = _number(data, at, 3)
        return cls(value >> 1 & 3, value >> 3, bool(value & 1))

    def write(self) -> bytes:
        return (self.size << 3 | self.kind << 1 | self.last).to_bytes(3, "little")

    @property
    def length(self) -> int:
        """The bytes that the block takes in the file, with this header."""
        return 3 + (1 if self.kind == RLE else self.size)


def block(kind: int, body: bytes) -> bytes:
    return BlockHeader(kind, len(body)).write() + body


def raw_blocks(data: bytes) -> Iterator[bytes | memoryview]:
    """The parts of blocks that give `data`."""
    for at in range(0, len(data), LARGEST_BLOCK):
        part = memoryview(data)[at : at + LARGEST_BLOCK]
        yield from (BlockHeader(RAW, len(part)).write(), part)


def zeros(size: int) -> bytes:
    """Blocks that give at least `size` zero bytes."""
    return (BlockHeader(RLE, LARGEST_BLOCK).write() + b"\0") * -(-size // LARGEST_BLOCK)


def sequences_block(literal_count: int, sequences: bytes) -> bytes:
    """A block with this sequences section, whose literals are all zero."""
    return block(COMPRESSED, (literal_count << 4 | 0b1101).to_bytes(3, "little") + b"\0" + sequences)


def match_block(offset_value: int) -> bytes:
    """A block that gives a zero and then copies some bytes. Values 1 to 3 name a repeat offset, and 4 is offset 1."""
    code = offset_value.bit_length() - 1
    # One sequence, with tables of one symbol each. The value's top bit doubles as the end mark of the bit stream.
    tables = bytes([1, 0b01010100, 1, code, MATCH_LENGTH - 3])
    return sequences_block(1, tables + offset_value.to_bytes(code // 8 + 1, "little"))


class Sections(NamedTuple):
    """The two parts of a compressed block."""

    literal_count: int
    huffman_literals: bytes
    """The literals section if it brings a Huffman table, and otherwise empty."""
    sequences: bytes
    """The sequences section, or nothing if it has no sequences."""


def read_sections(body: bytes) -> Sections:
    """Never raises. Damage gives nonsense here, and an error in the decoder."""
    first = _number(body, 0, 1)
    kind, size_format = first & 3, first >> 2 & 3
    if kind in (RAW, RLE):
        length = (1, 2, 1, 3)[size_format]
        count = _number(body, 0, length) >> (3 if length == 1 else 4)
        end = length + (count if kind == RAW else 1)
    else:
        length, bits = ((3, 10), (3, 10), (4, 14), (5, 18))[size_format]
        stored, count = divmod(_number(body, 0, length) >> 4, 1 << bits)
        end = length + stored
    literals, sequences = body[:end] if kind == COMPRESSED else b"", body[end:]
    return Sections(count, literals, b"" if sequences.startswith((b"\0", b"\x80\0")) else sequences)


def _number(data: bytes, at: int, length: int) -> int:
    return int.from_bytes(data[at : at + length], "little")
