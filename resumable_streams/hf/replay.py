"""The exact fallback: rows from the code of `datasets`, resumed by shard and row count."""

import copy
import traceback
import zipfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar, cast

import pyarrow as pa

from ..errors import DataChangedError, ResumableError, StorageError, bad_data, warn
from ..formats.base import Anchor, Extent, InferredFormat, Reader, Records, Row, rows_of
from ..formats.csv.header import check_header
from ..formats.values import MisfitError, holds
from ..randomness import Generators, key_of
from ..sources.glance import glance
from ..storage.backends.filesystems import own_event_loop
from ..storage.file import File, ReadAhead
from ..storage.settings import Shard, redact, redact_text
from . import private
from .json_documents import json_parts

_ROWS = 16
_TABLE_ROWS = 256


class ReplayAnchor(Anchor):
    last: int
    """A hash of the row before `row`, which shows whether a replay gives the same rows."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Replay(Reader):
    """A shard's recipe holds the keyword arguments for `generate`, which gives (key, row or table) pairs."""

    name: ClassVar[str] = "replay"
    seeks: ClassVar[bool] = False

    generate: Callable[..., Iterator[tuple[Any, Any]]]
    tables: bool
    why: str

    def cost(self, shard: Shard) -> str:
        return f"{self.why}: a resume REPLAYS the open shard up to its row, so the cost grows with the position in it"

    def infer(self, shard: Shard) -> InferredFormat:
        warn(f"Exact, but not immediate ({shard.name}): {self.cost(shard)}.")
        return {}

    def read(self, extent: Extent, anchor: Anchor | None, read_ahead: ReadAhead) -> Iterator[Records]:
        shard, target, row = extent.shard, anchor["row"] if anchor else 0, 0
        last = cast(ReplayAnchor, anchor)["last"] if anchor else None
        # A change of the pipeline gives a run the present rules, under which the same JSON record has other values.
        tag = {"rules": self.rules} if self._keeps_json_values else {}
        can_compare = not tag or "rules" in (anchor or {})
        for part in _without_credentials(self._parts(shard, extent.random_key), shard):
            first, row = row, row + len(part)
            if can_compare and first < target <= row and last != glance(_rows(part[target - first - 1 :][:1])[0]):
                raise self._differs(shard, f"gives another row {target:,}")
            for start in range(max(first, target), row, _TABLE_ROWS):
                rows = _rows(part[start - first : start - first + _TABLE_ROWS])
                offsets = range(start, start + len(rows))
                after = cast(ReplayAnchor, {"row": offsets.stop, "last": glance(rows[-1]), **tag})
                if isinstance(rows[0], MisfitError):
                    self.refuse_row(File(shard, self.store), start, rows[0].problem, rows[0].column)
                    yield Records([], after, 0, bad=offsets)
                else:
                    yield Records(rows, after, 0, lambda offsets=offsets: offsets)  # type: ignore[misc]
        if row < target:
            raise self._differs(shard, f"gives {row:,} rows, fewer")

    def _parts(self, shard: Shard, random_key: int | None) -> Iterator[Any]:
        own_event_loop()
        builder: Any = getattr(self.generate, "__self__", None)
        # A user's generator that draws random numbers must draw the same ones when it is replayed.
        if shard.url:
            generators = None
        elif random_key is None:
            generators = Generators(key_of(shard.name), mersenne=False)
        else:
            generators = Generators(key_of(shard.name, random_key), mersenne=True)
        pairs, row = self._generate(builder)(**shard.recipe), 0
        while True:
            if hasattr(builder, "storage_options"):
                # Its `open` holds the credentials of the last load.
                private.extend_dataset_builder_for_streaming(builder)
            try:
                with generators.in_use() if generators else nullcontext():
                    # A generator may go on to change the dict that it gave.
                    taken = islice(pairs, 1 if self.tables else _ROWS)
                    items = [dict(item) if isinstance(item, dict) else item for _, item in taken]
            except (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError, zipfile.BadZipFile) as error:
                if not shard.url:
                    raise
                problem = (
                    f"`datasets` cannot read on from here ({redact_text(str(error))[:300]}). Repair or remove the file "
                    'and resume with allow={"files"}, or pass on_bad_row="skip" to go on without the rest of it.'
                )
                raise bad_data(redact(shard.url), row, problem, place=self.place(row)) from error
            if not items:
                return
            part: Any = items[0] if self.tables else items
            if not row and self.rules >= 3 and self._has_csv_header(builder):
                check_header(redact(shard.url), part.column_names, builder.config.sep, builder.config.skiprows)
            yield part
            row += len(part)

    def _is_builder(self, name: str) -> bool:
        return getattr(self.generate, "__qualname__", "").startswith(f"{name}.")

    @property
    def _keeps_json_values(self) -> bool:
        return self.rules >= 3 and self._is_builder("Json")

    def _has_csv_header(self, builder: Any) -> bool:
        return self._is_builder("Csv") and not builder.config.names and builder.config.usecols is None

    def _generate(self, builder: Any) -> Callable[..., Iterator[tuple[Any, Any]]]:
        """The JSON builder's generator fails on a key or a type that drifts, so it gets a cast that does not."""
        if self.rules == 1 or not self._is_builder("Json"):
            return self.generate
        lenient = copy.copy(builder)
        lenient._cast_table = partial(self._cast_json, builder._cast_table)
        generate = partial(type(builder)._generate_tables, lenient)
        return partial(json_parts, self, builder, generate) if self._keeps_json_values else generate

    def _cast_json(self, cast: Callable[..., pa.Table], table: pa.Table, **options: Any) -> pa.Table:
        if self.schema is None:
            return cast(table, **options)
        others = [name for name in table.column_names if name not in self.schema.names]
        known = [name for name in table.column_names if name in self.schema.names and name in self.wanted]
        as_found = [] if self.declared else [name for name in known if not _fits(table[name], self.schema.field(name))]
        result = cast(table.select([name for name in known if name not in as_found]), **options)
        for name in as_found:
            result = result.set_column(result.column_names.index(name), name, table[name])
        if not self.declared:
            for name in others:
                result = result.append_column(name, table[name])
        return result

    def place(self, offset: int) -> str:
        return f"row {offset:,}"

    def _differs(self, shard: Shard, how: str) -> DataChangedError:
        return DataChangedError(
            f"Replaying {shard.name} {how} than when this state was saved. A source must give the same rows in the "
            "same order each time: seed it, and restore its data."
        )


def _without_credentials(parts: Iterator[Any], shard: Shard) -> Iterator[Any]:
    """The errors of `datasets` and of fsspec show whole URLs, with their signatures and passwords."""
    try:
        yield from parts
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        if "://" not in trace or redact_text(trace) == trace:
            raise
        if isinstance(error, ResumableError):
            raise error from None
        raise StorageError(
            f"{redact(shard.url or shard.name)} cannot be read ({type(error).__name__}). The cause, without its "
            f"credentials:\n{redact_text(trace)}"
        ) from None


def _fits(column: pa.ChunkedArray, field: pa.Field) -> bool:
    return bool(column.type == field.type or holds(field.type)(column.to_pylist()))


def _rows(part: Any) -> list[Row]:
    return rows_of(part) if isinstance(part, pa.Table) else part


def iterate_copy(node: Any) -> Iterator[tuple[Any, Any]]:
    """The rows of a node that we do not know, from a copy that has no position of its own yet."""
    yield from _fresh(node)


def _fresh(node: Any) -> Any:
    node = copy.copy(node)
    node._state_dict = None
    if hasattr(node, "ex_iterable"):
        node.ex_iterable = _fresh(node.ex_iterable)
    if hasattr(node, "ex_iterables"):
        node.ex_iterables = [_fresh(child) for child in node.ex_iterables]
    return node
