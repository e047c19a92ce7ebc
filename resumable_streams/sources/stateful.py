"""An iterable with torchdata's `state_dict` and `load_state_dict`, as a source. Its state is the reader's anchor."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, cast

import msgspec
from torch.utils.data._utils import worker

from ..errors import ResumableError
from ..formats.base import Anchor, Extent, InferredFormat, Reader, Records, Row, RowOptions
from ..randomness import key_of, seeded
from ..storage.file import ReadAhead
from ..storage.settings import Shard, Store
from .files.file_list import NOMINAL_SIZE, FileList
from .files.node import Files
from .foreign_state import from_json, to_json
from .glance import closer_glance

_STATE_BYTES_A_ROW = 1024  # a larger state is taken less often, and a resume passes the rows since


class StatefulAnchor(Anchor):
    state: object
    """That of the iterable and that of its iterator, where they have one."""


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_stateful(dataset: object) -> bool:
    return hasattr(dataset, "__iter__") and _has_state(dataset)


def stateful_source(iterable: Any) -> Files:
    """It is one shard, unless it has `num_shards` and `shard` as a stream of `datasets` does."""
    name, count = type(iterable).__name__, getattr(iterable, "num_shards", None) if hasattr(iterable, "shard") else None
    shards = [Shard(f"{name}-{index:05d}", NOMINAL_SIZE, recipe=index) for index in range(count or 1)]
    return Files.of(FileList("", shards), Stateful(store=Store(), iterable=_copy(iterable), num_shards=count))


def _copy(iterable: object) -> Any:
    try:
        return copy.deepcopy(iterable)
    except Exception as error:
        raise ResumableError(
            f"Each lane needs a copy of the {type(iterable).__name__}, and copying it fails ({error}). Open files and "
            "connections in __iter__, and not in __init__."
        ) from error


@contextmanager
def _as_if_alone(key: int) -> Iterator[None]:
    """Many iterables give a worker only its part of the rows. The lanes divide them again, and would lose the rest."""
    info, worker._worker_info = worker._worker_info, None
    try:
        with seeded(key, mersenne=True):
            yield
    finally:
        worker._worker_info = info


@dataclass(frozen=True, kw_only=True, eq=False)
class Stateful(Reader):
    name: ClassVar[str] = "iterable"
    seeks: ClassVar[bool] = False

    iterable: Any
    num_shards: int | None

    def options(self) -> RowOptions:
        return {"num_shards": self.num_shards or 1}

    def cost(self, shard: Shard) -> str:
        return f"{type(self.iterable).__name__}: a resume calls its load_state_dict"

    def place(self, offset: int) -> str:
        return f"row {offset:,}"

    def infer(self, shard: Shard) -> InferredFormat:
        """Ranks compare this, which shows an iterable that gives each rank other rows."""
        rows = (row for each in self.read(Extent(shard, 0, shard.size), None, ReadAhead()) for row in each.rows)
        return {"head": [closer_glance(row) for row in islice(rows, 1)]}

    def read(self, extent: Extent, anchor: Anchor | None, read_ahead: ReadAhead) -> Iterator[Records]:
        key, row = key_of(extent.shard.name, extent.random_key), anchor["row"] if anchor else 0
        state = cast(StatefulAnchor, anchor)["state"] if anchor else None
        with _as_if_alone(key):
            iterable, iterator = self._start(extent, state)
        while True:
            with _as_if_alone(key_of(key, row)):
                count = 1 + len(msgspec.json.encode(state)) // _STATE_BYTES_A_ROW
                # It may go on to change the dict that it gave.
                rows: list[Row] = [dict(item) if isinstance(item, dict) else item for item in islice(iterator, count)]
                if len(rows) == count:
                    own = iterator.state_dict() if iterator is not iterable and _has_state(iterator) else None
                    state = to_json([iterable.state_dict(), own])
            offsets, row = range(row, row + len(rows)), row + len(rows)
            # After its end, an iterable's state often stands for a new start.
            after = StatefulAnchor(row=row, state=state) if len(rows) == count else None
            yield Records(rows, after, 0, list(offsets).copy)
            if after is None:
                return

    def _start(self, extent: Extent, state: object) -> tuple[Any, Any]:
        """In the order of torchdata's loader."""
        iterable = _copy(self.iterable)
        if self.num_shards:
            iterable = iterable.shard(self.num_shards, extent.shard.recipe)
        if hasattr(iterable, "set_epoch"):
            iterable.set_epoch(extent.epoch)
        of_iterable, of_iterator = from_json(state) if state else (None, None)
        if state:
            iterable.load_state_dict(of_iterable)
        iterator = iter(iterable)
        if of_iterator is not None:
            iterator.load_state_dict(of_iterator)
        return iterable, iterator
