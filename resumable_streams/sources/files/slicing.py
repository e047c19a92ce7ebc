"""How large the slices of a shuffle are. Smaller ones mix better, and larger ones cost fewer requests."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from statistics import fmean, harmonic_mean

from ...core.shuffling import Shuffling
from ...errors import BadDataError
from ...formats.base import Reader, Shape
from ...storage.background import Task
from ...storage.file import File
from ...storage.known import MOST_BYTES
from ...storage.settings import Shard, protocol_of

SLICES_A_WINDOW = 20
_READS_WELL = 128 << 10  # decoded bytes
_FEWEST_SLICES = 512  # of a corpus that is too small for so many that read well
_FEWEST_ROWS = 4
_FOOTERS = 4
_FEW_BYTES = 256 << 20  # for the footers that all lanes fetch in an epoch
# A step of many lanes has rows of many slices anyway, and on the Hub each slice is a resolve for the same account.
_FEW_LANES, _BYTES_A_LANE = 64, 2 << 10
_SAMPLED_PLACES = 3
_WITHOUT_ROWS = Shape(row=1024)


def shape_of(reader: Reader, shards: Sequence[Shard]) -> Shape | None:
    """From a few places. None for a server that ignores Range, where each slice would read up to itself."""
    shards = [shard for shard in shards if shard.size]
    places = [len(shards) * (number + 0.5) / _SAMPLED_PLACES for number in range(_SAMPLED_PLACES)]
    bytes_ = [(int(place), int(place % 1 * shards[int(place)].size) * reader.offsets_are_bytes) for place in places]
    probes = [partial(_probe, reader, shards[file], byte) for file, byte in dict.fromkeys(bytes_)]
    if protocol_of(shards[0].url) != "file":
        probes = [Task(probe, decodes=True).result for probe in probes]  # type: ignore[misc]
    found = [probe() for probe in probes]
    if not all(seeks for _, seeks in found):
        return None
    shapes = [shape for shape, _ in found if shape] or [_WITHOUT_ROWS]
    rows, units, footers, memories, expansions = zip(*shapes)
    row, expansion = round(harmonic_mean(rows), 2), round(min(expansions), 2)
    return Shape(row, round(fmean(units)), round(fmean(footers)), round(fmean(memories)), expansion)


def _probe(reader: Reader, shard: Shard, byte: int) -> tuple[Shape | None, bool]:
    with closing(File(shard, reader.store)) as file:
        try:
            file.head()
            return reader.shape(file, byte) if file.backend.seeks else None, file.backend.seeks
        except BadDataError:  # reading will reach the damage and report it
            return None, file.backend.seeks


def slice_size(shape: Shape, shuffling: Shuffling, files: int, size: int, lanes: int, *, resharded: bool) -> int:
    """For a source of `files` files with `size` bytes.

    >>> slice_size(Shape(row=3200), Shuffling(0, 10, 10_000), files=100, size=10**11, lanes=8, resharded=False)
    1600000
    """
    if shuffling.slice_bytes:
        return max(shuffling.slice_bytes, round(shape.row))
    if resharded:
        return max(1, shape.unit)
    wanted = min(shuffling.window * shape.row, size / lanes) / SLICES_A_WINDOW
    reads_well = min(_READS_WELL / shape.expansion, size / _FEWEST_SLICES)
    floors = [reads_well, _FEWEST_ROWS * shape.row, shape.unit]
    if lanes > _FEW_LANES:
        floors.append(min(lanes * _BYTES_A_LANE, size / lanes / SLICES_A_WINDOW))
    if not _keeps_footers(shape, files, size, lanes):
        floors.append(min(_FOOTERS * shape.footer, size / files))
    return max(1, round(max(wanted, *floors)))


def _keeps_footers(shape: Shape, files: int, size: int, lanes: int) -> bool:
    """Whether each lane can fetch each footer just once. That may also cost little because the corpus is small."""
    is_cheap = files * min(shape.footer, size / files) * lanes <= max(size / _FOOTERS, _FEW_BYTES)
    return is_cheap and files * shape.footer_memory <= MOST_BYTES
