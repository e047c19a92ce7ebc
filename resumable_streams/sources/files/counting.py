"""Counting the rows of files: exactly, to find where `take` and `skip` cut, and roughly, for a whole source."""

from collections.abc import Sequence
from contextlib import closing, suppress

from ...errors import BadDataError, LimitError, logger, warn
from ...formats.base import Extent, Reader
from ...storage.file import ReadAhead
from ...storage.settings import Shard

Cut = Sequence[int]  # a shard's index, and an offset in it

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
