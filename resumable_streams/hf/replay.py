"""The exact fallback: rows from the code of `datasets`, resumed by shard and row count."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import pyarrow as pa
from datasets.streaming import extend_dataset_builder_for_streaming

from ..errors import DataChangedError, bad_data, warn
from ..formats.base import Anchor, Piece, Reader, Records, Row, rows_of
from ..stages.randomness import Generators, key_of
from ..storage.backends.filesystems import own_event_loop
from ..storage.file import Pace
from ..storage.settings import Shard, redact

_ROWS = 16
_TABLE_ROWS = 256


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

    def learn(self, shard: Shard) -> dict[str, Any]:
        warn(f"Exact, but not immediate. {self.cost(shard)}.")
        return {}

    def read(self, piece: Piece, anchor: Anchor | None, pace: Pace) -> Iterator[Records]:
        shard, target, row = piece.shard, anchor["row"] if anchor else 0, 0
        for part in self._parts(shard):
            first, row = row, row + len(part)
            if anchor and first < target <= row and anchor["last"] != _glance(_rows(part[target - first - 1 :][:1])[0]):
                raise self._differs(shard, f"gives another row {target:,}")
            for start in range(max(first, target), row, _TABLE_ROWS):
                rows = _rows(part[start - first : start - first + _TABLE_ROWS])
                offsets = range(start, start + len(rows))
                after = {"row": offsets.stop, "last": _glance(rows[-1])}
                yield Records(rows, after, 0, lambda offsets=offsets: offsets)  # type: ignore[misc]
        if row < target:
            raise self._differs(shard, f"gives {row:,} rows, fewer")

    def _parts(self, shard: Shard) -> Iterator[Any]:
        own_event_loop()
        builder = getattr(self.generate, "__self__", None)
        # A user's generator that draws random numbers must draw the same ones when it is replayed.
        generators = None if shard.url else Generators(key_of(shard.name))
        pairs = self.generate(**shard.recipe)
        while True:
            if hasattr(builder, "storage_options"):
                extend_dataset_builder_for_streaming(builder)  # its `open` holds the credentials of the last load
            try:
                with generators.in_use() if generators else nullcontext():
                    # A generator may go on to change the dict that it gave.
                    taken = islice(pairs, 1 if self.tables else _ROWS)
                    items = [dict(item) if isinstance(item, dict) else item for _, item in taken]
            except (ValueError, pa.ArrowException) as error:
                if not shard.url:
                    raise
                raise bad_data(redact(shard.url), 0, f"`datasets` cannot parse this file ({error}).") from error
            if not items:
                return
            yield items[0] if self.tables else items

    def _differs(self, shard: Shard, how: str) -> DataChangedError:
        return DataChangedError(
            f"Replaying {shard.name} {how} than when this state was saved. A source must give the same rows in the "
            "same order each time: seed it, and restore its data."
        )


def _rows(part: Any) -> list[Row]:
    return rows_of(part) if isinstance(part, pa.Table) else part


def _glance(row: Row) -> int:
    """A hash of the row's plain values. Strings with a slash may be paths, which change when data moves."""
    values = row.values() if isinstance(row, dict) else []
    plain = [v for v in values if type(v) is int or (type(v) is str and "/" not in v[:200])]
    return key_of(*(value[:200] if isinstance(value, str) else value for value in plain)) >> 32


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
