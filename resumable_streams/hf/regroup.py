"""Undoing what `shuffle` does to a concatenation: one pipeline for each shard, in an order of NumPy's."""

import copy
from typing import Any

from .sources import builder_of, children_of, generator_of, reads_files

_COUNTING = ("TakeExamplesIterable", "SkipExamplesIterable")
_CONCATENATED = "VerticallyConcatenatedMultiSourcesExamplesIterable"


def regroup(parts: list[Any]) -> list[Any]:
    groups: dict[Any, list[Any]] = {}
    for part in _flattened(parts):
        groups.setdefault(_origin(part, counted=False), []).append(part)
    return [_merged(group) for group in groups.values()]


def _flattened(parts: list[Any]) -> list[Any]:
    return [
        leaf
        for part in parts
        for leaf in (_flattened(part.ex_iterables) if type(part).__name__ == _CONCATENATED else [part])
    ]


def _origin(node: Any, counted: bool) -> Any:
    """Equal for parts that were cut from one pipeline."""
    name = type(node).__name__
    if hasattr(node, "kwargs"):
        # The rows that a count selects depend on the order of the shards, which only a file list gives back.
        if not any(isinstance(value, list) for value in node.kwargs.values()) or (counted and not reads_files(node)):
            return object()
        fixed = tuple(id(value) for value in node.kwargs.values() if not isinstance(value, list))
        return id(builder_of(node) or generator_of(node)), fixed
    if name.endswith("ConcatenatedMultiSourcesExamplesIterable") or not children_of(node):
        return object()
    function = getattr(node, "mask_function", None) or getattr(node, "function", None)
    settings = {
        key: value
        for key, value in vars(node).items()
        if key not in ("n", "ex_iterables") and isinstance(value, (int, str, list, dict)) and "state" not in key
    }
    below = tuple(_origin(child, counted or name in _COUNTING) for child in children_of(node))
    return name, id(function), repr(settings), below


def _merged(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    node = copy.copy(parts[0])
    if hasattr(node, "kwargs"):
        node.kwargs = {
            key: [item for part in parts for item in part.kwargs[key]] if isinstance(value, list) else value
            for key, value in node.kwargs.items()
        }
    elif hasattr(node, "ex_iterable"):
        node.ex_iterable = _merged([part.ex_iterable for part in parts])
    else:
        node.ex_iterables = [_merged(list(same)) for same in zip(*(part.ex_iterables for part in parts))]
    if type(node).__name__ in _COUNTING:
        node.n = sum(part.n for part in parts)
    return node
