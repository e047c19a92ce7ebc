"""JSON Lines."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ...errors import BadDataError, LimitError, bad_data, warn
from ...storage.file import File, ReadAhead
from ...storage.settings import Shard
from ...storage.stream import ByteStream
from ..base import Anchor, Cast, Extent, InferredFormat, Reader, Records, Row
from ..columns import ALL_COLUMNS
from ..lines import LineReader, Lines, StartsRecord, each_line, line_starts, record_blocks
from ..values import MisfitError
from .documents import BoundedDocuments
from .inference import HEAD_BYTES, sample_of, schema_of_samples
from .records import TOO_DEEP, Found, find_records, starts_of_object_lines, starts_record
from .rows import RowDecoder
from .types import JsonObject, depth_exceeds

_ARRAY = re.compile(rb"\s*\[")
_ARRAY_OR_INDENTED_OBJECT = re.compile(rb"\s*(\[|\{([^\r\n]*[,{\[])?[ \t]*[\r\n]+[ \t\"])")
_RULES_1 = (
    "; this run began under state format 1 and keeps its stricter rules, until you resume it with a change (any "
    'will do, such as a select_columns) and allow={"pipeline"}'
)


@dataclass(frozen=True, kw_only=True, eq=False)
class JsonLines(LineReader):
    name: ClassVar[str] = "jsonl"

    cast: Cast
    documents: Reader
    """Reads the files that are one JSON document rather than lines."""
    special: frozenset[str] = frozenset()
    by_line: bool = True

    def reader_for(self, head: bytes) -> Reader:
        is_document = _ARRAY if self.rules > 1 else _ARRAY_OR_INDENTED_OBJECT
        return self._bounded_documents if is_document.match(head) else self

    @property
    def _bounded_documents(self) -> Reader:
        return BoundedDocuments(store=self.store, parser=self.documents.following(max(2, self.rules)))

    @property
    def starts_record(self) -> StartsRecord | None:
        return starts_record if self.rules > 1 else None

    def splits(self, shard: Shard) -> bool:
        return self.by_line and super().splits(shard)

    def with_all_columns(self) -> Reader:
        return replace(self, wanted=ALL_COLUMNS, documents=self.documents.with_all_columns())

    def cost(self, shard: Shard) -> str:
        return super().cost(shard) if self.by_line else self.documents.cost(shard)

    def read(self, extent: Extent, anchor: Anchor | None, read_ahead: ReadAhead) -> Iterator[Records]:
        if anchor and "offset" not in anchor:
            return self._bounded_documents.read(extent, anchor, read_ahead)
        return super().read(extent, anchor, read_ahead)

    def infer(self, shard: Shard) -> InferredFormat:
        file = File(shard, self.store)
        try:
            stream, head = self.open_start(file, 0)
            if self.reader_for(head) is not self:
                return {"by_line": False, **self.documents.infer(shard)}
            if self.schema is not None:
                return {}
            lines = list(self._head(stream))
            if not lines:
                return {}
            return {"schema": base64.b64encode(schema_of_samples(lines).serialize()).decode()}
        except pa.ArrowInvalid as error:
            warn(f"No one schema fits the head of {file.label} ({error}). Values stay as the files have them.")
            return {}
        except BadDataError:
            return {}  # reading will reach the damage and report it there
        finally:
            file.close()

    def _head(self, stream: ByteStream) -> Iterator[bytes]:
        with suppress(BadDataError):  # reading will reach the damage and report it there
            for lines in record_blocks(stream, None, None, starts_record):
                for found in find_records(lines.data):
                    with suppress(ValueError, RecursionError):
                        if not found.problem:
                            yield sample_of(found.data, self.wanted)
                if lines.offset + len(lines.data) >= HEAD_BYTES:
                    return

    def with_inferred(self, inferred: InferredFormat) -> Reader:
        schema = self.schema
        if schema is None and "schema" in inferred:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(inferred["schema"])))
        return replace(self, schema=schema, by_line=inferred.get("by_line", True))

    def parse_block(self, data: bytes) -> list[Row] | None:
        rows = _decoder_of(self).decode(data)
        if rows is not None and self.rules == 1 and len(rows) != len(line_starts(data)):
            return None
        return rows

    def row_offsets(self, lines: Lines, count: int) -> list[int]:
        starts = starts_of_object_lines(lines.data)
        if starts is None or len(starts) != count:
            starts = np.array([found.offset for found in find_records(lines.data)], np.int64)
        offsets: list[int] = (starts + lines.offset).tolist()
        return offsets

    def parse_carefully(self, file: File, lines: Lines) -> Iterator[tuple[int, Row | MisfitError]]:
        for found in find_records(lines.data) if self.rules > 1 else _one_a_line(lines):
            offset = lines.offset + found.offset
            file.check_record(offset, len(found.data))
            try:
                yield offset, self._row_of(found)
            except MisfitError as misfit:
                yield offset, misfit
            except RecursionError:
                limit = self.store.limits.nesting
                problem = f"a record nests deeper than {limit} levels. If it is real, pass limits=Limits(nesting=...)."
                raise bad_data(file.label, offset, problem, LimitError) from None

    def _row_of(self, found: Found) -> Row:
        if found.problem:
            raise RecursionError if found.problem == TOO_DEEP else MisfitError(None, found.problem)
        decoder = _decoder_of(self)
        if rows := decoder.decode(found.data):
            return rows[0]
        record = self._load(found.data)
        if depth_exceeds(record, self.store.limits.nesting):
            raise RecursionError
        try:
            return decoder.from_record(record)
        except MisfitError as misfit:
            hint = _RULES_1 if self.rules == 1 and not self.declared else ""
            raise MisfitError(misfit.column, misfit.problem + hint) from None

    def _load(self, data: bytes) -> JsonObject:
        """The record's wanted part, by the standard parser. It takes NaN, lone surrogates and integers of any size."""
        wanted_part = _decoder_of(self).wanted_part
        try:
            return wanted_part(json.loads(data.decode("utf-8", self.errors or "strict")))
        except UnicodeDecodeError as error:
            problem = f"the record is not UTF-8 ({error.reason}); check encoding= in load_dataset"
        # A column is sound if it reads the same under two ways of mending bad bytes.
        one, other = (wanted_part(json.loads(data.decode("utf-8", way))) for way in ("replace", "surrogateescape"))
        for name in one:
            if name not in other or repr(one[name]) != repr(other[name]):
                raise MisfitError(name, problem)
        return one


@lru_cache(maxsize=256)
def _decoder_of(reader: JsonLines) -> RowDecoder:
    # Outside the reader, because msgspec's decoders do not pickle.
    return RowDecoder(reader, reader.special, reader.cast)


def _one_a_line(lines: Lines) -> Iterator[Found]:
    """Under rules 1, a line is a record or is bad."""
    for offset, line in each_line(lines._replace(offset=0)):
        if found := list(find_records(line)):
            several = len(found) > 1 or line.lstrip().startswith(b"\xef\xbb\xbf")
            yield Found(offset, line, f"the line is not one JSON value{_RULES_1}" if several else found[0].problem)
