"""Sampling files at places that are spread evenly over them."""

from bisect import bisect_right
from collections import Counter
from contextlib import closing
from itertools import accumulate

from ...core.block import Row
from ...core.sample import Budget, Sample
from ...errors import BadDataError, LimitError, ResumableError
from ...formats.base import Extent, Reader
from ...storage.chunks import CHUNK
from ...storage.file import ReadAhead
from ...storage.stream import codec_by_name
from .corpus import Corpus

_SLOT = 256 << 10  # bytes that are sampled at each place of a file that can be entered anywhere
_COMPRESSED_SLOT = 1 << 20
_MOST_FOOTERS = 32
Part = tuple[list[Row], float]


def sample_files(corpus: Corpus, budget: Budget) -> Sample:
    reader, extents = corpus.reader, list(map(corpus.extent, corpus.whole_files.values()))
    read_ahead, total = ReadAhead(), sum(extent.hi for extent in extents)
    counts = _rows_by_footers(reader, extents, budget, read_ahead)
    fetched, rows, reads = read_ahead.fetched, 0, []
    places = _places(reader, extents, budget)
    for extent, size in places:
        with closing(ReadAhead()) as read_ahead:
            most_rows = budget.rows - rows if total <= budget.sampled else budget.rows * size / budget.sampled
            reads.append(_read(reader, extent, size, most_rows, read_ahead))
        fetched, rows = fetched + read_ahead.fetched, rows + sum(len(part) for part, _ in reads[-1])
        if fetched >= budget.fetched or rows >= budget.rows:
            break
    if len(reads) >= 8:  # else the error is judged from the blocks within each
        reads = [[([row for part, _ in read for row in part], sum(size for _, size in read))] for read in reads]
    parts = [part for read in reads for part in read]
    if counts is None:
        return Sample.of(parts, total)
    return Sample.of([(part, len(part)) for part, _ in parts], counts)


def _rows_by_footers(reader: Reader, extents: list[Extent], budget: Budget, read_ahead: ReadAhead) -> int | None:
    rows = 0
    for extent in extents:
        if len(extents) > _MOST_FOOTERS or read_ahead.fetched > budget.fetched / 4:
            return None
        try:
            count = reader.rows_in(extent.shard, read_ahead)
        except BadDataError:  # sampling or reading will report it
            return None
        if count is None:
            return None
        rows += count
    return rows


def _places(reader: Reader, extents: list[Extent], budget: Budget) -> list[tuple[Extent, float]]:
    """Extents, with how many bytes to read of each. However many of them are read, they are spread over the source."""
    starts = [0, *accumulate(extent.hi for extent in extents)]
    if starts[-1] <= budget.sampled or not reader.seeks:
        return [(extents[index], extents[index].hi) for index in _spread(len(extents))]
    slot = _COMPRESSED_SLOT if codec_by_name(extents[0].shard.name) else _SLOT
    count = max(1, int(budget.sampled // slot))
    bytes_at = [starts[-1] * (2 * index + 1) // (2 * count) for index in _spread(count)]
    files = [bisect_right(starts, byte) - 1 for byte in bytes_at]
    places: dict[tuple[int, int], tuple[Extent, float]] = {}
    for byte, file, slots in zip(bytes_at, files, map(Counter(files).__getitem__, files)):
        extent = extents[file]
        if reader.splits(extent.shard):
            lo = max(0, min(byte - starts[file] - slot // 2, extent.hi - slot))
            places[file, lo] = (extent._replace(lo=lo, hi=min(extent.hi, lo + slot)), slot)
        else:  # only its head can be had
            places[file, 0] = (extent, slot * slots)
    return list(places.values())


def _spread(count: int) -> list[int]:
    """0 to `count`, in an order such as 0, 4, 2, 6, 1, 5, 3, 7."""
    return sorted(range(count), key=lambda index: f"{index:064b}"[::-1])


def _read(reader: Reader, extent: Extent, size: float, most_rows: float, read_ahead: ReadAhead) -> list[Part]:
    """Blocks of rows, each with the bytes that it took."""
    parts: list[Part] = []
    rows, byte = 0, extent.lo
    is_compressed = reader.seeks and codec_by_name(extent.shard.name)
    try:
        for records in reader.read(extent, None, read_ahead):
            stop = min(extent.hi, max(byte, records.consumed))
            parts.append((records.rows, stop - byte))
            rows, byte = rows + len(records.rows), stop
            if not reader.seeks and rows > most_rows:
                raise ResumableError(
                    f"estimate() cannot tell the length of {extent.shard.name} without reading all of it, and it has "
                    f"over {most_rows:,.0f} rows. Count the rows in a pass of your own."
                )
            has_enough = (byte - extent.lo >= size or rows >= most_rows) and (byte > 2 * CHUNK or not is_compressed)
            if reader.seeks and records.anchor and byte < extent.hi and has_enough:
                return _without_start(parts) if is_compressed else parts
    except BadDataError as error:
        if isinstance(error, LimitError) or not reader.skip_bad:
            raise
    last, taken = parts.pop() if parts else ([], 0)
    return [*parts, (last, taken + extent.hi - byte)]


def _without_start(parts: list[Part]) -> list[Part]:
    """A decoder has taken in more than it has given out. Between two such moments, that cancels out."""
    first = bisect_right(list(accumulate(size for _, size in parts)), CHUNK - 1) + 1
    return parts[first:] or parts
