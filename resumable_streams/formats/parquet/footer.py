"""A Parquet file's footer: where its column chunks lie, checked against its own counts.

The numbers are field ids in parquet.thrift.
"""

import copy
import threading
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple, cast

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ...storage.anchors import Anchor, Mark
from ...storage.chunks import CHUNK, Damage
from ...storage.file import File
from ..arrow_errors import decoding
from ..random_access import identify
from . import thrift
from .metadata_check import FOOTER, Trials

_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_CHUNKS, _GROUP_ROWS = 1, 3
_CHUNK_META, _CHUNK_INDEX_AT, _CHUNK_INDEX_SIZE = 3, 4, 5
_META_VALUES, _META_SIZE = 5, 7
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12, "BYTE_ARRAY": 0}
_BYTES_OF_A_CHUNK = 800  # in Arrow's parsed metadata
Span = tuple[int, int]


class ColumnChunk(NamedTuple):
    """The pages of one leaf column in one row group."""

    group: int
    leaf: int
    column: str
    start: int
    stop: int
    rows: int
    values: int
    flat: bool
    """Whether each row has one value. In a column with lists, a row has any number."""
    has_index: bool
    decoded_size: int
    """The bytes of the pages after decompression."""
    width: int
    """The bytes of one value, or 0 if values differ in length."""
    codec: str

    @property
    def label(self) -> str:
        return f"column {self.column!r} of row group {self.group}"


class Footer:
    def __init__(self, file: File) -> None:
        self._size, self._bytes = file.size, _fetch(file)
        self._struct: thrift.Struct = {}
        self._parsing = threading.Lock()
        self.digest = xxhash.xxh3_64_intdigest(self._bytes)
        self.walks: dict[int, object] = {}
        """Keeps what `shared_walk` has found for as long as the file is open."""
        self.groups_by_filter: dict[str, set[int]] = {}
        with decoding(FOOTER):
            self.metadata = metadata = pq.read_metadata(self.as_file())
            self.schema = metadata.schema.to_arrow_schema()
            self.names: list[str] = self.schema.names
            paths = pq.ParquetFile(pa.BufferReader(b""), metadata=metadata).reader.column_paths
            leaves = [metadata.schema.column(leaf) for leaf in range(len(paths))]
            self._flat = [not leaf.max_repetition_level for leaf in leaves]
            self._widths: list[int] = [_WIDTHS.get(leaf.physical_type, leaf.length) for leaf in leaves]
            self.group_rows: list[int] = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        self._paths: list[list[str]] = paths
        # Some old writers count 0 rows for the file, so only rows that no group has are damage.
        self.group_starts = [0, *accumulate(self.group_rows)]
        self.rows = self.group_starts[-1]
        if self.rows < metadata.num_rows or min(self.group_rows, default=0) < 0:
            raise Damage(f"{FOOTER} is corrupt: it counts {metadata.num_rows:,} rows, and its groups {self.rows:,}")
        self._trials = Trials(file, metadata, self.group_rows)

    @property
    def stored_size(self) -> int:
        return len(self._bytes)

    @property
    def memory(self) -> int:
        """About how many bytes it takes."""
        return 2 * len(self._bytes) + _BYTES_OF_A_CHUNK * len(self.group_rows) * len(self._paths)

    def groups_with(self, first: int, last: int) -> range:
        """Those that have a row from `first` to `last`."""
        starts = self.group_starts
        return range(max(0, bisect_right(starts, first) - 1), min(len(self.group_rows), bisect_right(starts, last)))

    def as_file(self) -> pa.BufferReader:
        return _as_file(self._bytes)

    def is_top_level(self, chunk: ColumnChunk) -> bool:
        return chunk.flat and len(self._paths[chunk.leaf]) == 1

    def chunks(self, group: int, columns: set[str]) -> list[ColumnChunk]:
        """The chunks of `columns`, in the order of the file."""
        leaves = [leaf for leaf, path in enumerate(self._paths) if path[0] in columns]
        self._trials.check(group, leaves or [0])
        if not leaves:
            self._chunk(group, 0)  # the group's count of rows will be trusted, so it is compared with a column's
        chunks = sorted((self._chunk(group, leaf) for leaf in leaves), key=lambda chunk: chunk.start)
        limits = [chunk.start for chunk in chunks[1:]] + [self._size]
        chunks = [chunk._replace(stop=min(chunk.stop, limit)) for chunk, limit in zip(chunks, limits)]
        for chunk in chunks:
            if not 0 < chunk.start < chunk.stop:
                raise Damage(f"{FOOTER} is corrupt: it gives {chunk.label} no place in the file")
        return chunks

    def _chunk(self, group: int, leaf: int) -> ColumnChunk:
        with decoding(FOOTER):
            described = self.metadata.row_group(group)
            if not described.num_columns or described.num_columns != len(self._paths):
                raise Damage(f"{FOOTER} is corrupt: row group {group} has other columns than the schema")
            meta = described.column(leaf)
        start = min(at for at in (meta.data_page_offset, meta.dictionary_page_offset, self._size) if at)
        chunk = ColumnChunk(
            group=group,
            leaf=leaf,
            column=self._paths[leaf][0],
            start=start,
            stop=start + meta.total_compressed_size,
            rows=self.group_rows[group],
            values=meta.num_values,
            flat=self._flat[leaf],
            has_index=meta.has_offset_index,
            decoded_size=meta.total_uncompressed_size,
            width=self._widths[leaf],
            codec=meta.compression,
        )
        if chunk.values < chunk.rows or (chunk.flat and chunk.values > chunk.rows):
            raise Damage(f"{FOOTER} is corrupt: {chunk.label} has {chunk.values:,} values for {chunk.rows:,} rows")
        return chunk

    def _parsed(self) -> thrift.Struct:
        """The footer as Thrift, for fields that pyarrow does not show. A large one is slow, so it is parsed once."""
        with self._parsing:
            self._struct = self._struct or thrift.read(self._bytes)[0]
            return self._struct

    def _group(self, chunk: ColumnChunk) -> thrift.Struct:
        return _item(self._parsed(), _FILE_GROUPS, chunk.group)

    def index_span(self, chunk: ColumnChunk) -> Span:
        """Where the chunk's page index lies."""
        described = _item(self._group(chunk), _GROUP_CHUNKS, chunk.leaf)
        start, size = thrift.integer(described, _CHUNK_INDEX_AT), thrift.integer(described, _CHUNK_INDEX_SIZE)
        if not 0 < start < start + size <= self._size:
            raise Damage("it has no place in the file")
        return start, start + size

    def shortened(self, chunk: ColumnChunk, size: int, rows: int, values: int) -> pq.FileMetaData:
        """A footer whose only row group is the chunk's, and in which the chunk has these counts."""
        group = copy.deepcopy(self._group(chunk))
        meta = thrift.member(_item(group, _GROUP_CHUNKS, chunk.leaf), _CHUNK_META)
        meta[_META_SIZE], meta[_META_VALUES] = thrift.of_integer(size), thrift.of_integer(values)
        group[_GROUP_ROWS] = thrift.of_integer(rows)
        footer = {**self._parsed(), _FILE_ROWS: thrift.of_integer(rows), _FILE_GROUPS: thrift.of_members([group])}
        source = _as_file(thrift.write(footer))
        with decoding(FOOTER):
            return pq.read_metadata(source)


def footer_of(file: File, anchor: Anchor | None = None) -> tuple[Mark, Footer]:
    """With the mark that identifies the file. A file that is entered many times fetches and parses it once."""
    if not (known := file.known):
        return identify(file, anchor), Footer(file)
    with known.lock:
        if known.footer is None:
            mark, footer = identify(file, anchor), Footer(file)
            known.keep_footer((mark, footer), footer.memory)
    mark, footer = cast(tuple[Mark, Footer], known.footer)
    return mark if not anchor or anchor["mark"] == mark else identify(file, anchor), footer


def _item(struct: thrift.Struct, field: int, index: int) -> thrift.Struct:
    items = thrift.members(struct, field)
    if index >= len(items):
        raise Damage(f"{FOOTER} is corrupt")
    return items[index]


def _fetch(file: File) -> bytes:
    tail = file.read(max(0, file.size - 8), file.size)
    start = file.size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != b"PAR1" or start < 4:
        raise Damage("the file does not end in a Parquet footer; it may be cut off")
    held = max(start, file.size - CHUNK)
    return file.read(start, held) + file.read(held, file.size - 8)


def _as_file(footer: bytes) -> pa.BufferReader:
    return pa.BufferReader(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1")
