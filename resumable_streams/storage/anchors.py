"""What a state records about an open file. All of it is JSON, and saved states depend on its keys."""

from typing import TypedDict

import xxhash

Mark = list[int | str]
"""`[start, length, hash]` of some of a file's bytes. A resume reads them again to check that the file is the same."""


def mark_of(start: int, data: bytes) -> Mark:
    return [start, len(data), xxhash.xxh3_64_hexdigest(data)]


def marked_range(mark: Mark) -> range:
    start, length, _ = mark
    return range(int(start), int(start) + int(length))


class Restart(TypedDict, total=False):
    """A place where decoding can begin without the bytes before it, such as the start of a zstd frame."""

    raw: int
    """The place's offset in the file."""
    out: int
    """Its offset in the decoded bytes."""
    mark: Mark | None
    """The file's bytes at `raw`. An anchor holds this key itself, and its restart does not."""

    window: str
    """Inside a gzip member or a zstd frame: what the decoder needs of the bytes before, compressed and in base64.

    For gzip that is 32 KiB of output, and for zstd a preamble (see `compression/zstd/preamble.py`).
    """
    sealed: bool
    """Whether the window is encrypted (see `compression/sealing.py`). Formats 1 and 2 have plain ones."""

    # A deflate block inside a gzip member also has these four.
    bit: int
    """The bit of the byte at `raw` with which the block starts."""
    crc: int
    """The checksum of the member's output before the block."""
    size: int
    """The length of that output."""
    proved: int
    """The offset in the file up to which the block was decoded to prove that it starts here."""

    # A place inside a zstd frame also has these.
    first: Mark
    """The first decoded bytes after the place."""
    checksum: bool
    """Whether the frame ends with a checksum."""
    hashed: bool
    """Whether the window begins with the state of that checksum."""

    # Text that is not UTF-8 has these two in place of `raw`.
    inner: "Restart"
    """The restart of the bytes before they were converted to UTF-8."""
    decoder: list[list[int] | int]
    """The state of the text decoder: `[pending bytes, flags]`."""


class Anchor(TypedDict, total=False):
    """What a reader needs to open a file again just before some row.

    JSON Lines has `{"offset": 131090, "mark": [...]}`, and Parquet `{"row": 4096, "mark": [...]}`. A format that needs
    more keys declares them in a subclass.
    """

    mark: Mark | None
    offset: int
    """The next byte, counted after decompression and conversion to UTF-8. Formats with a footer have none."""
    batch: int
    """The number of the next row's record batch, in an Arrow file."""
    row: int
    """The number of the next row, in its batch if there is one and otherwise in the file."""

    # A file that is compressed, or is not UTF-8, also has these three.
    codec: str | None
    restart: Restart
    """The last place before `offset` where decoding can begin."""
    reached: int
    """How much of the file had been read. A resume fetches that far in its first request."""
