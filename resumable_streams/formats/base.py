"""The interface of a file format: a `Reader` turns an `Extent` of a file into `Records`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import MISSING, dataclass, fields, replace
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, TypedDict

import pyarrow as pa

from ..errors import BadDataError, StateMismatchError, bad_data, logger
from ..storage.anchors import Anchor as Anchor
from ..storage.chunks import CHUNK
from ..storage.file import File, ReadAhead
from ..storage.known import KnownFile
from ..storage.settings import Shard, Store
from ..storage.stream import codec_by_name
from .columns import ALL_COLUMNS, Columns
from .seeking import Seeker

Row = Any
"""Usually a dict of columns, but a user's `map` or generator may give anything."""
RowOptions = dict[str, str | int | None]
"""The options of `load_dataset` that decide which records are rows, such as `{"sep": ";"}`."""
Cast = Callable[[pa.Table, pa.Schema], pa.Table]

_READERS: dict[str, type["Reader"]] = {}

RULES = 3
"""The version of the rules that decide which records are rows, and which are bad.

A resume reads some rows again and skips those that were already used, so it must count rows as the saving run did. A
state therefore records each source's rules and keeps them. A state of format version 1 has rules 1.
Rules 3 count as rules 2 do. They refuse a CSV header that is plainly wrong, and keep the values of JSON arrays and the
types of text.
"""


class InferredFormat(TypedDict, total=False):
    """What a reader found at the head of a source's first file. A state keeps it, so a resume need not look again."""

    schema: str
    """JSON: the inferred Arrow schema, serialized and in base64."""
    by_line: bool
    """JSON: false if a file is one document, such as an array, and not a record on each line."""
    kinds: dict[str, str]
    """CSV: the inferred kind of each column, by its name."""
    file_format: bool
    """Arrow: true for the IPC file format, which has a footer, and false for the stream format."""
    head: list[int]
    """A user's iterable: a hash of its first row."""


class Shape(NamedTuple):
    """What decides how small a slice of a file can be. All are stored bytes."""

    row: float
    unit: int = 0
    """What must be read in one piece, such as a row group."""
    footer: int = 0
    """What must be fetched before any row."""
    footer_memory: int = 0
    expansion: float = 1.0
    """How many times as large the rows are when decoded."""


class Visit(NamedTuple):
    """For an extent that is one of many small ones in its file. None of this changes a row."""

    known: KnownFile
    at_once: int
    """How many of its bytes to fetch before the first `Records`, which then happens in the background."""
    overhang: int
    """About how far its last record may reach beyond its end."""


class Pace(NamedTuple):
    """Where rows lie in their extent, for formats whose offsets are not bytes: `(offset - origin) / length` of it."""

    origin: float
    length: float
    size: float
    """The bytes of the extent's rows. A large row group goes whole to an extent, however small that is."""


class Extent(NamedTuple):
    """What a reader is asked for: the records whose first byte lies from `lo` up to `hi`.

    The extents of a shard meet end to end, so each record belongs to exactly one of them.
    """

    shard: Shard
    lo: int
    hi: int
    first: int = 0
    stop: int | None = None
    """Only records with offsets from `first` up to `stop` are selected, by `take` and `skip`."""
    outer: tuple[int, int, int] | None = None
    """For Parquet and Arrow: the `lo` and `hi` of the extent that this is all or part of, and a grain. A row group of
    at most that many bytes goes whole to one outer extent, so that two lanes do not both decode it."""
    random_key: int | None = None
    """Seeds the random numbers that a user's generator draws. Without it they depend on the shard's name alone."""
    epoch: int = 0
    """For the `set_epoch` of a user's iterable."""
    visit: Visit | None = None

    def rows_of(self, start: int, end: int, total: int) -> range:
        """Which of the rows from `start` to `end`, one row group of a shard with `total` rows, are in this extent.

        Rows of Parquet and Arrow have no first byte, so they count as spread evenly over the file. The extent from byte
        0 to 500 of a 1,000-byte file gets the first half of its rows.
        """
        first, stop = self.first, total if self.stop is None else self.stop
        start, end = max(start, first), min(end, stop)

        def cut(byte: int, grain: int) -> int:
            row = min(end, max(start, first + (stop - first) * byte // self.shard.size))
            if (end - start) * self.shard.size > grain * (stop - first):
                return row
            return start if 2 * row < start + end else end

        if start >= end:
            return range(0)
        lo, hi, grain = self.outer or (self.lo, self.hi, 0)
        low, high = cut(lo, grain), cut(hi, grain)
        edges = {lo: low, hi: high}
        return range(*(edges.get(byte, min(high, max(low, cut(byte, 0)))) for byte in (self.lo, self.hi)))

    def byte_after(self, row: int, total: int) -> int:
        """The first byte at which an extent can start without the rows before `row`. See `rows_of`."""
        stop = total if self.stop is None else self.stop
        return -(-self.shard.size * (row - self.first) // (stop - self.first))


class Records(NamedTuple):
    """Consecutive rows of one extent, with the place where reading goes on after them."""

    rows: list[Row]
    anchor: Anchor | None
    """Pass this to `read` to get the rows after these. It is None when the extent is known to end here."""
    consumed: int
    """About how many bytes of the shard lie before the end of these rows. An extent that starts there has none."""
    offsets: Callable[[], Sequence[int]] = list
    """Gives each row's offset; offsets rise within a file. It is a function because few streams need them."""
    bad: Sequence[int] = ()
    """The offsets of the bad records that were skipped among these rows."""
    pace: Pace | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Reader:
    """Reads one file format. A reader holds only options, so all lanes and files of a source share one."""

    name: ClassVar[str]
    seeks: ClassVar[bool] = True
    """False for a reader that resumes by reading its shard again from the start."""
    offsets_are_bytes: ClassVar[bool] = False
    binary: ClassVar[bool] = False
    """Whether the format always writes a header or a footer, so that a file of 0 bytes is damaged."""
    follows_features: ClassVar[bool] = False
    """Whether its rows have the features of `datasets` also without a `schema`."""

    store: Store
    skip_bad: bool = False
    schema: pa.Schema | None = None
    """The Arrow types of the rows, where known."""
    declared: bool = False
    """Whether `schema` comes from the user's `features=`. Otherwise it is a guess from the head of the first file."""
    wanted: Columns = ALL_COLUMNS
    """Later stages drop all other columns, so a reader need neither check them nor give them."""
    rules: int = RULES
    hides_sources: str | None = None
    """For a reader of a whole stream: why the sources in that stream cannot be seen, and the remedy."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _READERS[cls.name] = cls

    def read(self, extent: Extent, anchor: Anchor | None, read_ahead: ReadAhead) -> Iterator[Records]:
        """The extent's rows after `anchor`.

        Without an anchor, the first `Records` has no rows. Its anchor lets a state identify the file before any row is
        read.
        """
        if self.lacks_bytes(extent.shard):
            raise File(extent.shard, self.store).damaged(
                0, "the file has 0 bytes, so it was never written or is cut off"
            )
        if extent.shard.size:
            file = File(extent.shard, self.store, read_ahead, extent.visit and extent.visit.known)
            try:
                yield from self.read_file(file, extent, anchor)
            finally:
                file.close()

    def lacks_bytes(self, shard: Shard) -> bool:
        """Whether the shard has 0 bytes and should not. Plain text may be empty, and under rules 1 any file may."""
        return not shard.size and self.rules > 1 and self.seeks and bool(self.binary or codec_by_name(shard.name))

    def read_file(self, file: File, extent: Extent, anchor: Anchor | None) -> Iterator[Records]:
        """Like `read`, on a file that is open and not empty. Each format implements this."""
        raise NotImplementedError

    def offsets_in(self, shard: Shard) -> Iterator[Sequence[int]]:
        """The offsets of all the shard's rows, in parts."""
        if (rows := self.rows_in(shard)) is not None:
            return iter([range(rows)])
        return (records.offsets() for records in self.read(Extent(shard, 0, shard.size), None, ReadAhead()))

    def rows_in(self, shard: Shard, read_ahead: ReadAhead | None = None) -> int | None:
        """The number of the shard's rows, if a footer tells it."""
        return None

    def splits(self, shard: Shard) -> bool:
        """Whether reading can begin at any byte without an anchor, so that lanes can each read a part."""
        return False

    def shape(self, file: File, byte: int) -> Shape | None:
        """For a format that `splits`, from a look at the file near that byte. None if no row starts there."""
        rows, lo = 0, max(0, min(byte, file.size - CHUNK)) if self.offsets_are_bytes else 0
        extent = Extent(file.shard, lo, min(file.size, lo + CHUNK))
        for records in self.read_file(file, extent, None):
            rows += len(records.rows) + len(records.bad)
            # Bytes are read to the extent's end, because the size of a block depends on where the file is stored.
            if rows and not self.offsets_are_bytes and (records.consumed >= extent.hi or not records.anchor):
                return Shape(row=min(records.consumed, file.size) / rows)
        return Shape(row=(extent.hi - lo) / rows) if rows else None

    def rows_from(self, whole: Extent, bytes_: Sequence[int], count: int) -> list[range]:
        """For each of these bytes of a file, the offsets between which the first `count` records from there on lie."""
        found = []
        for byte in bytes_:
            offsets: list[int] = []
            with closing(ReadAhead()) as read_ahead, suppress(BadDataError):  # reading will report the damage
                extent = whole._replace(lo=byte)
                for records in replace(self, skip_bad=True).read(extent, None, read_ahead):
                    offsets += sorted([*(records.offsets() if records.rows else ()), *records.bad])
                    if len(offsets) >= count:
                        break
            found.append(range(offsets[0], offsets[:count][-1] + 1) if offsets else range(0))
        return found

    def offsets_of(self, file: File, extent: Extent) -> range:
        """For a format that `splits`: a range with the offsets of the extent's rows, and of no others in the file."""
        raise NotImplementedError

    def extent_with(self, whole: Extent, byte: int, offsets: range) -> Extent:
        """A small extent that has the records which `rows_from` has found from this byte."""
        return whole._replace(lo=byte, hi=min(whole.hi, offsets.stop) if self.offsets_are_bytes and byte else whole.hi)

    @property
    def transcodes(self) -> bool:
        """Whether it reads text in another encoding than UTF-8."""
        return False

    def seeker(self, file: File) -> Seeker | None:
        """How to enter the file near any row, for `fetch`. None if it can only be read from its start."""
        return None

    def with_all_columns(self) -> "Reader":
        return replace(self, wanted=ALL_COLUMNS)

    def infer(self, shard: Shard) -> InferredFormat:
        """Look at the head of the source's first file, `shard`, for what the options leave open."""
        return {}

    def with_inferred(self, inferred: InferredFormat) -> "Reader":
        """A copy of this reader that uses what `infer` gave."""
        return self

    def following(self, rules: int) -> "Reader":
        """A copy of this reader that follows these `RULES`. Rules 1 check every column, wanted or not."""
        return replace(self, rules=rules, wanted=self.wanted if rules > 1 else ALL_COLUMNS)

    def options(self) -> RowOptions:
        """The options that decide which records are rows. A state records them, and a resume compares them."""
        return {}

    def origin(self, offset: int) -> dict[str, int]:
        """A row's offset as the user sees it in the row's origin."""
        return {"offset": offset}

    def offset_of(self, offset: int, batch: int | None) -> int | None:
        """The reverse of `origin`. None if no row of this format has such an origin."""
        return offset if batch is None else None

    def cost(self, shard: Shard) -> str:
        """A sentence for `explain()` on how a resume inside this shard works, and what it costs."""
        return _STREAM_COSTS.get(codec_by_name(shard.name), _LINEAR)

    def place(self, offset: int) -> str:
        """A row's offset in words."""
        return f"byte {offset:,}"

    def refuse_row(self, file: File, offset: int, problem: str, column: str | None = None) -> None:
        """Raise for a bad record, or log it when such records are skipped."""
        if not self.skip_bad:
            problem = f'{problem}. Repair it, or pass on_bad_row="skip".'
            raise bad_data(file.label, offset, problem, column=column, place=self.place(offset)) from None
        error = bad_data(file.label, offset, problem, column=column, place=self.place(offset))
        logger.warning("Skipping a bad row: %s", error)


def stand_in_reader(name: str) -> Reader:
    """For the files of a saved run. With what that run inferred, it tells how they divide, but it cannot read."""
    if name not in _READERS:
        raise StateMismatchError(f"This state has files of the unknown format {name!r}. Upgrade resumable_streams.")
    required = [each for each in fields(_READERS[name]) if each.default is each.default_factory is MISSING]
    options: dict[str, Any] = dict.fromkeys(each.name for each in required)
    return replace(_READERS[name](**options), store=Store())


_LINEAR = "decompresses and discards from the start of the file, so the cost GROWS with the position in the file"
_STREAM_COSTS = {
    None: "seeks to a byte offset: about 0.3 MB fetched and 1 MB held per open file",
    "gzip": "restarts at a deflate block: about 2 MB fetched, and 32 KiB of the data in the state, per open file",
    "zstd": (
        "restarts at a frame or at a checkpoint inside one: up to 12 MB fetched, and a window of up to 8 MiB of the "
        "data saved, per open file. With a larger window (--long, --ultra) the cost GROWS within the frame"
    ),
}


def rows_of(table: pa.Table) -> list[Row]:
    """`table.to_pylist()`, in less time."""
    rows = list(map(dict.copy, repeat(dict.fromkeys(table.column_names), len(table))))
    for name, column in zip(table.column_names, table.columns):
        for row, value in zip(rows, column.to_pylist()):
            row[name] = value
    return rows
