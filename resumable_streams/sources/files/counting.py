"""Counting the rows of files: exactly, to find where `take` and `skip` cut, and roughly, for a whole source."""

from collections.abc import Sequence
from contextlib import closing, suppress

from ...errors import BadDataError, LimitError, logger, warn
from ...formats.base import Extent, Reader
from ...storage.file import ReadAhead
from ...storage.settings import Shard

Cut = list[int]  # a shard's index, and an offset in it

_SAMPLED_SHARDS = 3
_SAMPLED_BYTES = 2 << 20
_SAMPLED_ROWS = 50_000


def locate(reader: Reader, shards: Sequence[Shard], row: int) -> Cut:
    """The cut that has `row` rows before it."""
    for index, shard in enumerate(shards if row else []):
        try:
            for offsets in reader.offsets_in(shard):
                if row <= len(offsets):
                    return [index, offsets[row - 1] + 1]
                row -= len(offsets)
        except BadDataError as error:
            if isinstance(error, LimitError) or not reader.skip_bad:
                raise
            logger.warning("Counting rows for take or skip without the rest of a damaged file: %s", error)
    return [len(shards) if row else 0, 0]


def pieces_between(reader: Reader, shards: Sequence[Shard], start: Cut, stop: Cut | None) -> list[Extent]:
    def is_cut_by_bytes(shard: Shard) -> bool:
        return reader.offsets_are_bytes and reader.splits(shard)

    # An offset can be past the file's size, when the file's name hides that it is compressed.
    pieces = [
        Extent(each, 0, each.size, file=file) for file, each in enumerate(shards[: stop[0] + 1 if stop else None])
    ]
    if stop and stop[0] < len(pieces):
        piece = pieces[stop[0]]
        pieces[stop[0]] = piece._replace(
            stop=stop[1], hi=min(stop[1], piece.hi) if is_cut_by_bytes(piece.shard) else piece.hi
        )
    if start[0] < len(pieces):
        piece = pieces[start[0]]
        lo = max(0, min(start[1], piece.shard.size - 1)) if is_cut_by_bytes(piece.shard) else 0
        pieces[start[0]] = piece._replace(first=start[1], lo=lo)
    pieces = [piece for piece in pieces[start[0] :] if piece.stop != 0]
    return [piece for piece in pieces if piece.lo < piece.hi or reader.lacks_bytes(piece.shard)]


def estimate_rows(reader: Reader, shards: Sequence[Shard]) -> float:
    """From the rows per byte at the heads of a few shards, spread over the list."""
    shards = [shard for shard in shards if shard.size]
    step = -(-len(shards) // _SAMPLED_SHARDS)
    samples = [_sample(reader, shard) for shard in shards[step // 2 :: max(1, step)]]
    rows_in_sampled = sum(rows * shard.size / max(1, size) for shard, rows, size in samples)
    return rows_in_sampled * sum(shard.size for shard in shards) / max(1, sum(shard.size for shard, _, _ in samples))


def _sample(reader: Reader, shard: Shard) -> tuple[Shard, int, int]:
    """The shard, the rows that were read, and the bytes that they took."""
    rows = 0
    with closing(ReadAhead()) as read_ahead, suppress(BadDataError):  # reading will reach the damage and report it
        for records in reader.read(Extent(shard, 0, shard.size), None, read_ahead):
            rows += len(records.rows)
            if records.anchor and rows and (records.consumed >= _SAMPLED_BYTES or rows >= _SAMPLED_ROWS):
                if not records.consumed:
                    warn(f"The length of {shard.name} is unknown, so a shuffled concatenation may put its rows late.")
                return shard, rows, records.consumed or shard.size
    return shard, rows, shard.size
