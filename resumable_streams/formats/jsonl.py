"""JSON Lines."""

import base64
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from ..errors import BadDataError, LimitError, bad_data, warn
from ..storage.file import File, Pace
from ..storage.settings import Shard
from .base import Anchor, Cast, Piece, Reader, Records, Row
from .json_types import RowTypes, depth_exceeds
from .lines import LineReader, line_blocks

_HEAD = 10 << 20  # what `datasets` infers types from
_DOCUMENT = re.compile(rb"\s*(\[|\{([^\r\n]*[,{\[])?[ \t]*[\r\n]+[ \t\"])")  # an array, or an object over several lines
_decoder = json.JSONDecoder()


@dataclass(frozen=True, kw_only=True, eq=False)
class JsonLines(LineReader):
    name: ClassVar[str] = "jsonl"

    cast: Cast
    documents: Reader
    """Reads the files that are one JSON document rather than lines."""
    special: frozenset[str] = frozenset()
    by_line: bool = True

    def reader_for(self, head: bytes) -> Reader:
        return self.documents if _DOCUMENT.match(head) else self

    def splits(self, shard: Shard) -> bool:
        return self.by_line and super().splits(shard)

    def cost(self, shard: Shard) -> str:
        return super().cost(shard) if self.by_line else self.documents.cost(shard)

    def read(self, piece: Piece, anchor: Anchor | None, pace: Pace) -> Iterator[Records]:
        if anchor and "offset" not in anchor:
            return self.documents.read(piece, anchor, pace)
        return super().read(piece, anchor, pace)

    def learn(self, shard: Shard) -> dict[str, Any]:
        file = File(shard, self.store)
        try:
            stream, head = self.open_start(file, 0)
            if self.reader_for(head) is not self:
                return {"by_line": False, **self.documents.learn(shard)}
            if self.schema is not None:
                return {}
            lines: list[bytes] = []
            try:
                for offset, data, _ in line_blocks(stream, None):
                    lines += filter(None, map(_for_inference, data.splitlines()))
                    if offset + len(data) >= _HEAD:
                        break
            except BadDataError:
                pass  # reading will reach the damage and report it there
            options = pyarrow.json.ReadOptions(block_size=max(_HEAD, sum(map(len, lines)) + len(lines)))
            schema = pyarrow.json.read_json(io.BytesIO(b"\n".join(lines)), read_options=options).schema
            return {"schema": base64.b64encode(schema.serialize()).decode()}
        except pa.ArrowInvalid as error:
            warn(
                f"No one schema fits the head of {file.label} ({error}). Values stay as JSON has them, and read slower."
            )
            return {}
        finally:
            file.close()

    def knowing(self, facts: dict[str, Any]) -> Reader:
        schema = self.schema
        if schema is None and "schema" in facts:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(facts["schema"])))
        return replace(self, schema=schema, by_line=facts.get("by_line", True))

    def parse_block(self, data: bytes) -> list[Row] | None:
        if self.schema is None:
            return None
        types = _row_types(self)
        try:
            rows = msgspec.to_builtins(types.decoder.decode_lines(data))
            # decode_lines lets a record run over several lines, which must not depend on where a block ends.
            if len(rows) != np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")) + (not data.endswith(b"\n")):
                return None
            if types.inexact and depth_exceeds(rows, self.store.limits.nesting + 1):
                return None
            return types.finish(rows)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None

    def parse_line(self, file: File, offset: int, line: bytes) -> list[Row]:
        if not line.strip():
            return []
        if rows := self.parse_block(line.rstrip()):
            return rows
        limit = self.store.limits.nesting
        try:
            record = self._load(line)
            too_deep = depth_exceeds(record, limit)
        except RecursionError:
            too_deep = True
        if too_deep:
            problem = f"a record nests deeper than {limit} levels. If it is real, pass limits=Limits(nesting=...)."
            raise bad_data(file.label, offset, problem, LimitError)
        if self.schema is None:
            return [record]
        types = _row_types(self)
        return types.finish([types.conform(record)])

    def _load(self, line: bytes) -> dict[str, Any]:
        """The standard parser, which takes NaN, lone surrogates and integers of any size."""
        try:
            record = _decoder.decode(self.decode(line))
        except UnicodeDecodeError as error:
            raise ValueError(f"the line is not UTF-8 ({error.reason}); check encoding= in load_dataset") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"the line is not one JSON value ({error.msg}, column {error.colno})") from None
        if not isinstance(record, dict):
            raise ValueError("the line is not a JSON object")
        return record


@lru_cache(maxsize=256)
def _row_types(reader: JsonLines) -> RowTypes:
    # Outside the reader, because msgspec's decoders do not pickle.
    return RowTypes(reader.schema, reader.special, reader.cast)


def _for_inference(line: bytes) -> bytes | None:
    """The line with a plain float for each number that Arrow's parser refuses; None for a bad line."""
    try:
        record = json.loads(line, parse_constant=lambda _: 0.5, parse_int=lambda n: 0 if abs(int(n)) < 2**63 else 0.5)
        return json.dumps(record, ensure_ascii=False).encode(errors="replace") if isinstance(record, dict) else None
    except (ValueError, RecursionError):
        return None
