"""Where rows come from. Origins travel beside a block's rows, so no function of the user's ever sees them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, overload

from torch.utils.data._utils.collate import default_collate_fn_map

from ..errors import BadDataError, ResumableError, bad_data
from ..formats.base import Reader, Row
from .skips import SkipCounter


@dataclass(frozen=True, eq=False)
class Place:
    """The file that rows were read from. Map-style data has no file and no reader."""

    file: str = ""
    reader: Reader | None = None
    skips: SkipCounter | None = None


SourceRow = tuple[Place, int]  # the int is the row's offset
Origin = SourceRow | list[SourceRow]  # a list for a row that was made from several


class OriginsInFile(Sequence[Origin]):
    """The origins of some rows of one block. Finding a block's offsets takes time, so it waits until they are used."""

    def __init__(self, place: Place, offsets: Callable[[], Sequence[int]], rows: range) -> None:
        self._place, self._offsets, self._rows = place, offsets, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Origin]:
        return zip(repeat(self._place), self._offsets()[self._rows.start : self._rows.stop : self._rows.step])

    @overload
    def __getitem__(self, index: int) -> Origin: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Origin]: ...
    def __getitem__(self, index: int | slice) -> Origin | Sequence[Origin]:
        if isinstance(index, slice):
            return OriginsInFile(self._place, self._offsets, self._rows[index])
        return self._place, self._offsets()[self._rows[index]]


def joined(origins: Iterable[Origin]) -> list[SourceRow]:
    """The origin of a row that was made from rows with these."""
    return [each for origin in origins for each in (origin if isinstance(origin, list) else [origin])]


def error_at(origin: Origin, problem: str, column: str | None) -> BadDataError:
    (place, offset), *others = joined([origin])
    where = place.reader.place(offset) if place.reader else f"index {offset:,}"
    if others:
        where += f" or one of the {len(others):,} rows mapped with it"
    return bad_data(place.file, offset, problem, column=column, place=where)


class Origins(list[dict[str, Any]]):
    """What `origin_column` holds for a row that was made from several."""


# Their number differs from row to row, which default_collate refuses in a plain list.
default_collate_fn_map[Origins] = lambda batch, **_: list(batch)


def with_origin_column(rows: list[Row], origins: Sequence[Origin], column: str) -> list[Row]:
    for row in rows:
        if not isinstance(row, dict):
            raise ResumableError(f"origin_column needs rows that are dicts, and these are {type(row).__name__}.")
        if column in row:
            raise ResumableError(f"The rows already have a column {column!r}. Choose another origin_column.")
    return [
        {**row, column: Origins(map(_described, origin)) if isinstance(origin, list) else _described(origin)}
        for row, origin in zip(rows, origins)
    ]


def _described(origin: SourceRow) -> dict[str, Any]:
    place, offset = origin
    return {"file": place.file, **(place.reader.origin(offset) if place.reader else {"offset": offset})}
