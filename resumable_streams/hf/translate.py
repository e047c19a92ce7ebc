"""Walking the private tree of a `datasets` stream. A node that is not known exactly is never guessed at."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch

from ..core.node import Node
from ..errors import ResumableError, warn
from ..formats.columns import ALL_COLUMNS, Columns
from ..sources.files.node import Files
from ..sources.stateful import is_stateful, stateful_source
from ..stages import select
from ..stages.bad_rows import Transform
from ..stages.concat import Concat
from ..stages.convert import Convert, ConvertConfig
from ..stages.filter import Filter, FilterConfig
from ..stages.group import Group, GroupConfig
from ..stages.interleave.config import InterleaveConfig
from ..stages.interleave.node import Interleave
from ..stages.map import Map, MapConfig, batch_of, block_size_for
from ..stages.repeat import repeat
from ..stages.shard_by_row import FixedRows, ShardByRow
from ..stages.shuffle import DEFAULT_STREAMS, seed_of, shuffle
from ..stages.take_in_order import take
from ..stages.zip import Zip
from . import column_changes, private, versions
from .formatting import Formatting
from .known_columns import KnownColumns, combined
from .map_style import indexed, is_map_style
from .regroup import regroup
from .sources import Reading, Shuffling, children_of, features_of, known_columns_of, opaque, source_of
from .table_maps import TableFilter, TableMap, TensorBatch
from .tables import refuse_other_types
from .value_errors import keeping_misfits, raise_misfits

_TAKE, _SKIP = "TakeExamplesIterable", "SkipExamplesIterable"


class Translation(NamedTuple):
    root: Node
    features: Any = None
    is_formatted: bool = False
    epoch: torch.Tensor | None = None
    """The shared tensor in which the dataset keeps its epoch."""
    rank: int | None = None
    world_size: int | None = None
    has_known_rows: bool = True
    """False if a transform or a choice of columns makes the rows differ from the features."""


class _Above(NamedTuple):
    """What the stages above a node mean for it."""

    shuffling: Shuffling = None
    wanted: Columns = ALL_COLUMNS
    features: Any = None
    """Those that are put on the node's rows as they are, as by `cast_column`."""


class _Part(NamedTuple):
    node: Node
    columns: KnownColumns = KnownColumns()


def translate(dataset: Any, reading: Reading) -> Translation:
    if isinstance(dataset, datasets.IterableDataset):
        versions.check_version()
        try:
            split, epoch = dataset._distributed, torch.as_tensor(dataset._epoch, device="cpu")
            root = _Translator(reading, dataset._token_per_repo_id).whole(dataset)
        except (AttributeError, KeyError) as error:
            raise private.unexpected(f"a part is missing ({error})") from error
        place = (split.rank, split.world_size) if split else (None, None)
        return Translation(root, dataset.features, bool(dataset._formatting), epoch, *place)
    if isinstance(dataset, (datasets.DatasetDict, datasets.IterableDatasetDict)):
        raise TypeError(f"This is a dict of the splits {list(dataset)}. Pass one of them, or split= to load_dataset.")
    if isinstance(dataset, datasets.Dataset):
        columns = dataset.format["columns"]
        is_whole = dataset.format["type"] != "custom" and columns == dataset.column_names
        return Translation(indexed(dataset), dataset.features, bool(dataset.format["type"]), has_known_rows=is_whole)
    if is_map_style(dataset):
        return Translation(indexed(dataset))
    if is_stateful(dataset):
        return Translation(stateful_source(dataset))
    raise TypeError(
        f"Cannot wrap a {type(dataset).__name__}. Pass a `datasets` stream, a map-style dataset, or an iterable with "
        "state_dict and load_state_dict; datasets.IterableDataset.from_generator makes a stream of any generator."
    )


class _Translator:
    def __init__(self, reading: Reading, tokens: Any) -> None:
        self.reading, self.tokens = reading, tokens

    def whole(self, dataset: Any) -> Node:
        """Adds the step that `IterableDataset.__iter__` puts on top of the tree."""
        top, formatting, features = dataset._ex_iterable, dataset._formatting, dataset.features
        part, tokens = self.part(top, _Above(features=features)), self.tokens
        if formatting and (top.iter_arrow or formatting.is_table):
            step = Formatting(features, formatting.format_type, tokens, True, part.columns, ALL_COLUMNS, True, True)
            return self._with_step(part.node, step)
        if formatting or (features and top.features != features):
            return self._format(part, top, features, formatting, tokens, ALL_COLUMNS).node
        return part.node

    def part(self, node: Any, above: _Above) -> _Part:
        name = type(node).__name__
        if type(node) is private.node_class(name) and name in _HANDLERS:
            versions.check_node(node)
            return _HANDLERS[name](self, node, above)
        generators = [
            each.generator for each in _walk(node) if isinstance(getattr(each, "generator", 0), np.random.Generator)
        ]
        if above.shuffling == "unseeded" or any(seed_of(generator) is None for generator in generators):
            raise ResumableError(f"{name} can only be replayed, which an unseeded shuffle or mix prevents. Pass seed=.")
        return self._source(opaque(node, self.reading), node, above.features, KnownColumns())

    def _leaf(self, node: Any, above: _Above) -> _Part:
        source = source_of(node, self.reading, above.shuffling, above.wanted)
        features = datasets.Features({**(features_of(node) or {}), **(above.features or {})})
        return self._source(source, node, features, known_columns_of(node, source.reader))

    def _source(self, source: Files, node: Any, features: Any, columns: KnownColumns) -> _Part:
        step = Formatting(features, None, self.tokens, bool(node.iter_arrow), columns, ALL_COLUMNS, not node.is_typed)
        return _Part(replace(source, decoding=step), columns)

    def _pass(self, node: Any, above: _Above) -> _Part:
        return self.part(node.ex_iterable, above)

    def _formatted(self, node: Any, above: _Above) -> _Part:
        part = self._pass(node, above._replace(features=node.features or above.features))
        return self._format(
            part, node.ex_iterable, node.features, node.formatting, node.token_per_repo_id, above.wanted
        )

    def _format(self, part: _Part, below: Any, features: Any, formatting: Any, tokens: Any, wanted: Columns) -> _Part:
        in_arrow, for_tables = bool(below.iter_arrow), bool(formatting and formatting.is_table)
        format_type = formatting.format_type if formatting and not for_tables else None
        decode = not below.is_typed and not (for_tables and in_arrow)
        step = Formatting(features, format_type, tokens, in_arrow, part.columns, wanted, decode)
        return _Part(self._with_step(part.node, step), step.columns_after)

    def _with_step(self, parent: Node, step: Formatting) -> Node:
        if step.does_nothing:
            return parent
        # Decoded media are large, so few rows are decoded at a time.
        return self._convert(parent, step, size=8 if step.decodes_media else 256)

    def _convert(self, parent: Node, transform: Transform, size: int = 256, columns: str = "") -> Node:
        config, skip_bad = ConvertConfig(columns), self.reading.skip_bad
        return Convert(config=config, parents=(parent,), transform=transform, batch_size=size, skip_bad=skip_bad)

    def _select(self, node: Any, above: _Above) -> _Part:
        names = list(node.column_names)
        parent, columns = self._pass(node, above._replace(wanted=Columns(only=frozenset(names))))
        transform = partial(column_changes.select, names, frozenset(columns.of_sources))
        return _Part(self._convert(parent, transform, columns=f"select {names}"), columns.selected(names))

    def _map(self, node: Any, above: _Above) -> _Part:
        parent, columns = self._pass(node, _Above(above.shuffling, column_changes.wanted_by_map(node, above.wanted)))
        filters, formatting = hasattr(node, "mask_function"), node.formatting
        function = (node.mask_function or bool) if filters else node.function
        if getattr(node, "is_batch_accumulate_arrow_table_function", False):
            grouped = Group(config=GroupConfig(list(node.function.keywords["columns"])), parents=(parent,))
            return _Part(ShardByRow(parents=(grouped,), reason="batch(by_column=)"))
        if renaming := column_changes.renaming_of(node):
            renamed = self._convert(parent, renaming, columns=renaming.description)
            return _Part(renamed, columns.renamed(renaming.new_name))
        concurrency = node.max_num_running_async_map_functions_in_parallel
        size = block_size_for(node.batched, node.batch_size, function, concurrency)
        decodes = getattr(function, "func", None) is private._apply_async
        if decodes:
            function = keeping_misfits(node.function)
        config_type = FilterConfig if filters else MapConfig
        arguments: dict[str, Any] = {
            "config": config_type.of(function, size, node.batched, node.with_indices, node.drop_last_batch),
            "parents": (parent,),
            "function": function,
            "remove_columns": node.remove_columns or (),
            "input_columns": node.input_columns,
            "fn_kwargs": node.fn_kwargs,
        }
        if decodes:
            return _Part(self._convert(Map(**arguments), raise_misfits))
        if formatting and formatting.is_table:
            if node.batched and columns.schema is not None:
                arguments["parents"] = (self._convert(parent, partial(refuse_other_types, columns.schema)),)
            stage: Map = (TableFilter if filters else TableMap)(
                **arguments, format_type=formatting.format_type, schema=columns.schema
            )
        else:
            to_batch = TensorBatch(formatting.format_type) if formatting and formatting.is_tensor else batch_of
            stage = (Filter if filters else Map)(**arguments, to_batch=to_batch)
        adds_column = getattr(function, "func", None) is private.add_column_fn  # it pairs rows with values by index
        return _Part(stage.over_all_lanes(indices_choose_rows=adds_column), columns if filters else KnownColumns())

    def _shuffle(self, node: Any, above: _Above) -> _Part:
        seed = seed_of(node.generator)
        shuffling: Shuffling = "unseeded" if seed is None or above.shuffling == "unseeded" else "seeded"
        parent, columns = self._pass(node, above._replace(shuffling=shuffling))
        # `datasets` leaves the interleaving out when asked for one shard, but also over take and skip, and before 5.
        counted = any(type(each).__name__ in (_TAKE, _SKIP) for each in _walk(node))
        default = DEFAULT_STREAMS if counted or not private.node_class("InterleavedShardsExamplesIterable") else 1
        streams = getattr(node.ex_iterable, "max_input_shards", default)
        return _Part(shuffle(parent, seed, node.buffer_size, streams), columns)

    def _count(self, node: Any, above: _Above) -> _Part:
        parent, columns = self._pass(node, above)
        if not node.split_when_sharding:
            warn("take and skip count the rows of the whole job here, not of each rank as after split_dataset_by_node.")
        return _Part((take if type(node).__name__ == _TAKE else select.skip)(parent, node.n), columns)

    def _repeat(self, node: Any, above: _Above) -> _Part:
        parent, columns = self._pass(node, above)
        return _Part(repeat(parent, node.num_times), columns)

    def _several(self, children: Sequence[Any], above: _Above) -> tuple[tuple[Node, ...], KnownColumns]:
        parts = [self.part(child, above._replace(features=None)) for child in children]
        return tuple(part.node for part in parts), combined([part.columns for part in parts])

    def _mix(self, node: Any, above: _Above) -> _Part:
        parents, columns = self._several(node.ex_iterables, above)
        config = InterleaveConfig(node.stopping_strategy, [1.0] * len(parents))
        if hasattr(node, "generator"):
            given = config.weights if node.probabilities is None else node.probabilities
            weights = list(map(float, given))
            if parents and (len(weights) != len(parents) or not min(weights) >= 0 or not sum(weights) > 0):
                raise ValueError(
                    f"probabilities={given} must hold a weight of 0 or more for each of {len(parents)} sources."
                )
            config = config.but(weights=weights, seed=seed_of(node.generator))
        return _Part(Interleave(config=config, parents=parents), columns)

    def _concat(self, node: Any, above: _Above) -> _Part:
        parents, columns = self._several(regroup(node.ex_iterables) if above.shuffling else node.ex_iterables, above)
        return _Part(Concat(parents=parents), columns)

    def _zip(self, node: Any, above: _Above) -> _Part:
        parents, columns = self._several(node.ex_iterables, above._replace(shuffling=None))
        return _Part(
            FixedRows(parents=(Zip(parents=parents),), reason="concatenate(axis=1)"), replace(columns, schema=None)
        )


_HANDLERS: dict[str, Callable[[_Translator, Any, _Above], _Part]] = {
    "ExamplesIterable": _Translator._leaf,
    "ArrowExamplesIterable": _Translator._leaf,
    "RebatchedArrowExamplesIterable": _Translator._pass,
    "InterleavedShardsExamplesIterable": _Translator._pass,
    "FormattedExamplesIterable": _Translator._formatted,
    "SelectColumnsIterable": _Translator._select,
    "MappedExamplesIterable": _Translator._map,
    "FilteredExamplesIterable": _Translator._map,
    "BufferShuffledExamplesIterable": _Translator._shuffle,
    _TAKE: _Translator._count,
    _SKIP: _Translator._count,
    "RepeatExamplesIterable": _Translator._repeat,
    "CyclingMultiSourcesExamplesIterable": _Translator._mix,
    "RandomlyCyclingMultiSourcesExamplesIterable": _Translator._mix,
    "VerticallyConcatenatedMultiSourcesExamplesIterable": _Translator._concat,
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": _Translator._zip,
}


def _walk(node: Any) -> list[Any]:
    return [node, *(each for child in children_of(node) for each in _walk(child))]
