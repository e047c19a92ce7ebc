"""`map`, with the arguments and the merging rules of `datasets`."""

import asyncio
import inspect
import os
import pickle
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, compress
from typing import Any, TypeVar

from ..core.arguments import optional_number
from ..core.block import Row, Taken
from ..core.blockwise import Blockwise, Builder, Built, counting_anchor
from ..core.config import Config, Difference
from ..core.digest import digest_of, exact_part
from ..core.lane import Lane
from ..core.node import Node
from ..core.position import START, BlockwiseAnchor, CountingAnchor, Position
from ..core.rebuilding import other_rows
from ..core.scratch import scratch_copy, state_of, with_generators
from ..core.size import Size
from ..errors import BadDataError, ResumableError
from ..formats.values import MisfitError
from ..ledger.counters import beside_excluded
from ..ledger.origins import error_at, is_excluded
from ..randomness import seeded
from .alignment import ROWS_TO_TRY, Trial, has_moved_values
from .shard_by_row import FixedRows, ShardByRowConfig

# Seeding the global generators costs as much as mapping a dozen small rows, so plain maps share a seeding too.
PLAIN_BLOCK = 16
_SAMPLED_ROWS = 1000
_CALLED_TWICE = 4  # rows, on a resume
_DIGESTED_OF_PLAIN, _DIGESTED_OF_BATCH = 3, 8  # rows of a block
Batch = dict[str, Any]


def batch_of(rows: list[Row]) -> Batch:
    columns = dict.fromkeys(chain.from_iterable(rows))
    return {column: [row.get(column) for row in rows] for column in columns}


def rows_in(batch: Batch) -> list[Row]:
    lengths = {column: len(values) for column, values in batch.items()}
    if len(set(lengths.values())) > 1:
        raise ResumableError(
            f"A batched map gave columns of different lengths: {lengths}. Return every column at one length, "
            "or name the input columns in remove_columns."
        )
    return [dict(zip(batch, values)) for values in zip(*batch.values())]


_T = TypeVar("_T")
_C = TypeVar("_C", bound="MapConfig")


class MapConfig(Config, frozen=True, tag="map"):
    notes = ("function",)
    runs_function = True

    batch_size: int
    function: str
    """Its name. The code of a function cannot be compared."""
    batched: bool = False
    drop_last_batch: bool = False
    with_indices: bool = False

    @classmethod
    def of(
        cls: type[_C], function: object, size: int, batched: bool, with_indices: bool, drop_last_batch: bool = False
    ) -> _C:
        return cls(size, name_of(function), bool(batched), bool(drop_last_batch), bool(with_indices))

    @property
    def name(self) -> str:
        return f"{self.kind}({self.function})"

    @property
    def label(self) -> str:
        return f"{self.kind} {self.function}"

    def differences_from(self, saved: "MapConfig") -> list[Difference]:
        # A plain map has a batch size that the user never gave.
        compared = saved if saved.batched == self.batched else saved.but(batch_size=self.batch_size)
        differences = super().differences_from(compared)
        if saved.name != self.name:
            differences.append(Difference(f"{saved.name} is {self.name} now", only_warns=True))
        return differences


@dataclass(frozen=True, kw_only=True, eq=False)
class Map(Blockwise):
    rebuilds_last_block = True

    config: MapConfig
    function: Callable[..., Any]
    input_columns: Sequence[str] | None = None
    remove_columns: Sequence[str] = ()
    fn_kwargs: Mapping[str, Any] = field(default_factory=dict)
    to_batch: Callable[[list[Row]], Any] = batch_of

    @property
    def block_size(self) -> int:
        return self.config.batch_size

    def builder(self, lane: Lane, position: Position) -> Builder:
        # A load that allows edits takes the values out. Then only a memory that changes the row count matters.
        is_checked = "of" in position and lane.rebuilding.checks_functions
        is_checked = is_checked and ("values" in position or self.config.batched)

        def block(inputs: Taken, anchor: BlockwiseAnchor) -> Built:
            nonlocal is_checked
            if is_checked:
                is_checked = False
                if finding := self._state_of_its_own(lane, inputs.rows[:_CALLED_TWICE], values="values" in position):
                    raise other_rows(lane.index, self.config.name, finding)
            return self._block(lane, inputs, anchor)

        return block

    def _state_of_its_own(self, lane: Lane, rows: list[Row], *, values: bool) -> str | None:
        """Calls a copy twice, since a saved block need not show a set of seen texts, or a generator of floats."""
        (function, arguments), generators = with_generators((self.function, dict(self.fn_kwargs)))
        twin, results = replace(self, function=function, fn_kwargs=arguments), []
        try:
            for _ in range(2):
                with seeded(0, lane.rules.numpy_as_usual):
                    outputs = twin._mapped(pickle.loads(pickle.dumps(rows)), 0)
                results.append((list(map(exact_part, outputs)), list(map(state_of, generators))))
        except Exception:  # such as a function that needs a full batch
            return None
        (first, generators_before), (second, generators_after) = results
        if len(first) != len(second) or (values and first != second):
            return "it gives other outputs when it is called again"
        return "it draws from a generator of its own" if values and generators_before != generators_after else None

    def _block(self, lane: Lane, inputs: Taken, anchor: BlockwiseAnchor) -> Built:
        if self.drops_batch(inputs):
            return Built([], None)
        if "regroups" in anchor:
            self._leave_out_excluded(inputs)
        built = self._built(lane, inputs, anchor)
        if built.origins is None and self._leave_out_excluded(inputs):
            anchor["regroups"] = True
            return self._built(lane, inputs, anchor)
        return built

    def _leave_out_excluded(self, inputs: Taken) -> bool:
        """Of a batch whose outputs cannot be told apart later. If all its rows are excluded, so are its outputs."""
        keeps = [not is_excluded(origin) for origin in inputs.origins] if self.has_exclusions else []
        if all(keeps) or not any(keeps):
            return False
        left_out = [origin for origin, is_kept in zip(inputs.origins, keeps) if not is_kept]
        inputs.rows[:], inputs.origins[:] = compress(inputs.rows, keeps), compress(inputs.origins, keeps)
        inputs.origins[0] = beside_excluded(inputs.origins[0], left_out, len(left_out))
        return True

    def _built(self, lane: Lane, inputs: Taken, anchor: BlockwiseAnchor) -> Built:
        is_undecided = self.config.batched and "regroups" not in anchor and anchor.get("traced", 0) < ROWS_TO_TRY
        trial = Trial(inputs.rows) if is_undecided and len(inputs.rows) > 1 else None
        rows = self.run(self._mapped, inputs, lane, anchor["row"])
        if trial and len(rows) == len(inputs.rows):
            again = None if self.config.with_indices else partial(self._again, lane, anchor["row"])
            if trial.traces(rows, again):
                anchor["traced"] = anchor.get("traced", 0) + len(rows)
            else:
                anchor["regroups"] = True
        is_aligned = len(rows) == len(inputs.rows) and "regroups" not in anchor
        if is_aligned and not (self.config.batched and has_moved_values(inputs.rows, rows)):
            return Built(rows, inputs.origins, values=self._digest(rows, inputs.rows))
        digest = self._digest(rows, None)
        return Built(rows, None, shape=digest, values=digest)  # only its values tell which row is which

    def drops_batch(self, inputs: Taken) -> bool:
        return self.config.batched and self.config.drop_last_batch and len(inputs.rows) < self.block_size < sys.maxsize

    def run(self, work: Callable[[list[Row], int], _T], inputs: Taken, lane: Lane, first_row: int) -> _T:
        """Call `work` with the rows and their first index, under the seed of their block."""
        first_index = first_row + (lane.carryover.indices.get(lane.route.name, 0) if self.config.with_indices else 0)
        try:
            with seeded(self.block_key(lane, first_row) ^ lane.branch, lane.rules.numpy_as_usual):
                return work(inputs.rows, first_index)
        except MisfitError as misfit:
            raise error_at(inputs.origins, f"{misfit.problem}.", misfit.column) from misfit.__cause__

    def block_key(self, lane: Lane, first_row: int) -> int:
        return self.key(lane, lane.identity, first_row)

    def _again(self, lane: Lane, first_row: int, rows: list[Row]) -> list[Row]:
        with seeded(self.key(lane, first_row), lane.rules.numpy_as_usual):
            return self.with_scratch_function()._mapped(rows, 0)

    def _digest(self, rows: list[Row], inputs: list[Row] | None) -> int:
        """Of what the function has made of a few rows. The columns that it passes on are other stages' work."""
        made: list[object] = []
        count = _DIGESTED_OF_BATCH if self.config.batched else _DIGESTED_OF_PLAIN
        for index in range(len(rows) - 1, -1, -1 - len(rows) // count):
            row, given = rows[index], inputs[index] if inputs else None
            if not (isinstance(row, dict) and isinstance(given, dict)):
                made.append(exact_part(row))
                continue
            for name, value in row.items():
                if name not in given:
                    made.append(exact_part(value))
                elif value is not given[name] and (part := exact_part(value)) != exact_part(given[name]):
                    made.append(part)
        return digest_of(made)

    def _mapped(self, rows: list[Row], first_row: int) -> list[Row]:
        inputs = [self.to_batch(rows)] if self.config.batched else rows
        given = [dict(item) if isinstance(item, dict) else item for item in inputs]
        merged = list(map(self._merge, inputs, given, self.call(given, first_row, len(rows))))
        return rows_in(merged[0]) if self.config.batched else merged

    def call(self, inputs: list[Any], first_row: int, count: int) -> list[Any]:
        indices = range(first_row, first_row + count)
        results = []
        for item, index in zip(inputs, [list(indices)] if self.config.batched else indices):
            arguments = [item] if self.input_columns is None else [item[column] for column in self.input_columns]
            if self.config.with_indices:
                arguments.append(index)
            results.append(self.function(*arguments, **self.fn_kwargs))
        if inspect.isawaitable(results[0]):
            return asyncio.run_coroutine_threadsafe(_gather(results), _event_loop(os.getpid())).result()
        return results

    def _merge(self, original: Any, given: Any, result: Any) -> Any:
        if not isinstance(original, dict):  # an item of a map-style dataset
            return result
        if not isinstance(result, Mapping):
            raise ResumableError(
                f"{name_of(self.function)} returned {type(result).__name__}; a map must return a dict."
            )
        for column in self.remove_columns:
            original.pop(column, None)
            if result is given and isinstance(result, dict):
                result.pop(column, None)
        return {**original, **result}

    @property
    def one_to_one(self) -> bool:
        return not self.config.batched

    def size(self, of_parents: Sequence[Size]) -> Size:
        return of_parents[0] if self.one_to_one else super().size(of_parents)

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        parent = self.parent.narrowed(start, stop) if self.one_to_one else None
        return parent and self.on(parent)

    def split(self, rows: int, seed: int) -> tuple[Node, Node]:
        return self.on_each_part(rows, seed)

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        if not self.one_to_one or "changed" in position:
            return super().advance(lane, position, count)
        anchor, skip = counting_anchor(position), position.get("skip", 0)
        rest = (skip + count) % self.block_size
        lane.ledger_writer.counted_before += skip
        parent, whole = self.parent.advance(lane, anchor["parent"], skip + count - rest)
        rest = rest and self.parent.advance(lane, parent, rest)[1]
        return {"at": CountingAnchor(parent=parent, row=anchor["row"] + whole), "skip": rest}, whole + rest - skip

    def measured_size(self) -> Size:
        """The parent's rows, times the outputs per input of the first blocks."""
        size = super().measured_size()
        if self.one_to_one or self.block_size == sys.maxsize:
            return size
        inputs = outputs = 0
        with closing(Lane()) as lane, suppress(BadDataError):  # reading will reach the damage and report it
            for block in self.on_scratch().open(lane, START):
                inputs, outputs = inputs + block.start.get("of", [0])[0], outputs + len(block.rows)
                if inputs >= _SAMPLED_ROWS:
                    break
        return size._replace(rows=size.rows * (outputs / inputs if inputs else 1))

    @property
    def depends_on_values(self) -> bool:
        return not self.one_to_one

    def on_scratch(self) -> "Map":
        return replace(self.with_scratch_function(), parents=(self.parent.on_scratch(),))

    def with_scratch_function(self) -> "Map":
        function, arguments = scratch_copy((self.function, dict(self.fn_kwargs)))
        return replace(self, function=function, fn_kwargs=arguments)

    @classmethod
    def stand_in(cls, config: MapConfig, parents: tuple[Node, ...]) -> Node:
        return cls(config=config, parents=parents, function=lambda row, *index: row)

    def explain(self, lanes: int) -> str | None:
        if self.block_size == sys.maxsize:
            return f"{self.kind}: the whole lane is one batch, so a resume reads and maps ALL of it again"
        return f"{self.kind}: a resume calls {name_of(self.function)} again on one block of {self.block_size:,} rows"

    def over_all_lanes(self, *, indices_choose_rows: bool = False) -> Node:
        """Indices number the rows of the whole dataset, so with them every lane must run the function on all rows."""
        if not self.config.with_indices:
            return self
        # An index can choose the rows of a hold-out, so each row must keep its own through shuffles and epochs.
        was_free = self.kind == "map" and not indices_choose_rows
        config = ShardByRowConfig(fixed_order=True)
        return FixedRows(config=config, parents=(self,), reason=f"{self.kind} with indices", was_free=was_free)


def block_size_for(batched: bool, batch_size: int | None, function: Any, concurrency: int = 1000) -> int:
    if batched:
        size = optional_number("batch_size", batch_size)
        return size if size and size > 0 else sys.maxsize
    return concurrency if inspect.iscoroutinefunction(function) else PLAIN_BLOCK


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


async def _gather(awaitables: list[Any]) -> list[Any]:
    return await asyncio.gather(*awaitables)


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One loop a process, since users' sessions and semaphores stay bound to the first that they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="resumable_streams").start()
    return loop
