"""Noticing a `datasets` whose private tree is not the one that the translation was written for."""

from typing import Any

import datasets

from ..errors import ResumableError
from .private import new_setting, unexpected
from .sources import builder_of, children_of

_SETTINGS = {
    "ExamplesIterable": "generate_examples_fn generate_more_kwargs_fn kwargs",
    "ArrowExamplesIterable": "generate_tables_fn generate_more_kwargs_fn kwargs",
    "RebatchedArrowExamplesIterable": "batch_size drop_last_batch force_convert_to_arrow",
    "InterleavedShardsExamplesIterable": "max_input_shards",
    "FormattedExamplesIterable": "formatting token_per_repo_id force_convert_to_python",
    "SelectColumnsIterable": "column_names",
    **dict.fromkeys(
        ("MappedExamplesIterable", "FilteredExamplesIterable"),
        "function mask_function batched batch_size drop_last_batch remove_columns with_indices input_columns fn_kwargs "
        "formatting max_num_running_async_map_functions_in_parallel is_batch_accumulate_arrow_table_function "
        "decoding_pool",
    ),
    "BufferShuffledExamplesIterable": "buffer_size generator",
    **dict.fromkeys(
        ("TakeExamplesIterable", "SkipExamplesIterable"), "n block_sources_order_when_shuffling split_when_sharding"
    ),
    "RepeatExamplesIterable": "num_times",
    **dict.fromkeys(
        ("CyclingMultiSourcesExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable"),
        "stopping_strategy bool_strategy_func generator probabilities",
    ),
    "VerticallyConcatenatedMultiSourcesExamplesIterable": "",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": "",
}
_STRATEGIES = ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement")


def check_version() -> None:
    if datasets.__version__.startswith("5.0."):
        raise ResumableError(
            f"datasets {datasets.__version__} builds a shuffle in a way that would lose rows here. Install another "
            'version: pip install "datasets>=5.1".'
        )


def check_node(node: Any) -> None:
    """For a node of a known class: refuse a known one in a new role, and a setting that would be ignored."""
    name = type(node).__name__
    if setting := new_setting(node, {*_SETTINGS[name].split(), "ex_iterable", "ex_iterables"}):
        raise unexpected(f"{name} has the setting {setting}")
    for child in children_of(node):
        if type(child).__name__ == "InterleavedShardsExamplesIterable" and name != "BufferShuffledExamplesIterable":
            raise unexpected(f"{name} interleaves shards, which only a shuffle is known to do")
    if name.endswith("CyclingMultiSourcesExamplesIterable"):
        if node.stopping_strategy not in _STRATEGIES:
            raise unexpected(f"a mix has stopping_strategy={node.stopping_strategy!r}")
        # interleave_datasets copies each source, with its builder.
        builders = [_builders_below(child) for child in children_of(node)]
        if sum(map(len, builders)) > len(set().union(*builders)):
            raise unexpected("it mixes parts of one source, which interleave_datasets never does")


def _builders_below(node: Any) -> set[int]:
    if hasattr(node, "generate_tables_fn") or hasattr(node, "generate_examples_fn"):
        return {id(builder)} if isinstance(builder := builder_of(node), datasets.DatasetBuilder) else set()
    return set().union(*map(_builders_below, children_of(node)))
