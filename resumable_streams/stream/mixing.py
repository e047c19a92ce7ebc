"""`rs.mix`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from ..core.arguments import optional_number
from ..core.block import Row
from ..core.node import Node, nodes_in
from ..core.plan import Plan
from ..errors import ResumableError
from ..run.run import Run
from ..run.shared import Epoch
from ..sources.indexed import Indexed
from ..stages.bad_rows import SkipBad
from ..stages.convert import Convert
from ..stages.exclude import with_exclude_on_top
from ..stages.laps import limit_of
from ..stages.marks import widened
from ..stages.mix.config import MixConfig
from ..stages.mix.node import Mix, refuse_schedules
from ..stages.mix.schedule import Schedule, Weights
from ..stages.pack.base import gives_source_ids
from .mix_sources import has_mix
from .row_type import RowType
from .stream import ResumableStream
from .wrapping import resumable

T = TypeVar("T")
MaxEpochs = float | Mapping[str, float | None] | None


def mix(
    sources: Mapping[str, Any],
    weights: Weights | Schedule,
    *,
    by: Literal["rows", "tokens"] = "rows",
    column: str = "input_ids",
    max_epochs: MaxEpochs = None,
    lanes: int | None = None,
) -> ResumableStream:
    """Draw from named sources so that their rows, or their tokens, keep to the weights. One that ends starts again.

    >>> from itertools import islice
    >>> mixed = rs.mix({"web": [{"text": "w"}], "code": [{"text": "c"}]}, {"web": 3, "code": 1}, by="rows")
    >>> "".join(sorted(row["text"] for row in islice(mixed, 8)))
    'ccwwwwww'

    Args:
        sources: Wrapped streams, or anything that `resumable` takes. Their columns may differ.
        weights: By name, or a `Schedule` of them. They need not add up to 1.
        column: The column whose lengths count as tokens.
        max_epochs: For all sources or by name. After that many a source leaves, and the others share its weight.
            The mix ends when all have left. With 2.5, the third pass has half of the source's rows.
        lanes: As in `resumable`.
    """
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) and name for name in sources):
        raise ValueError(f'sources must be a dict by names, as in {{"web": stream}}, and is {sources!r:.100}.')
    if by not in ("rows", "tokens"):
        raise ValueError(f'by must be "rows" or "tokens", and is {by!r}.')
    lanes = optional_number("lanes", lanes, least=1)
    names, schedule = sorted(sources), weights if isinstance(weights, Schedule) else Schedule({0: weights})
    _refuse_unknown("weights", schedule.names, names)
    if unweighted := [name for name in names if name not in schedule.names]:
        raise ValueError(f"Source {unweighted[0]!r} has no weight. Give it one, or 0 if it is not to be read yet.")
    limits, streams = _limits(max_epochs, names), {name: _wrapped(name, sources[name]) for name in names}
    if by == "tokens":
        for name, stream in streams.items():
            stream.row_type.require(f"Counting the tokens of source {name!r}", [column])
    parents = tuple(_as_source(stream.stages, column) for stream in streams.values())
    root = Mix(config=MixConfig(by, column, names, schedule.saved(), limits), parents=parents)
    every_name = [name for node in nodes_in(root) for name in node.parent_names]
    if twice := [name for name in every_name if every_name.count(name) > 1]:
        raise ValueError(f"Two sources of these nested mixes have the name {twice[0]!r}. Rename one.")

    each = list(streams.values())
    plan = Plan(root, origin_column=_common("origin_column", [stream.run.plan.origin_column for stream in each]))
    lanes = lanes or _common("lanes", [stream.run.lanes for stream in each])
    run = Run(with_exclude_on_top(plan), lanes, Epoch(max(stream.run.epoch.get() for stream in each), None))
    return ResumableStream(run, _common("rank and world_size", [stream.place for stream in each]), _row_type(streams))


def _refuse_unknown(argument: str, given: Iterable[str], names: list[str]) -> None:
    if unknown := sorted(set(given).difference(names), key=str):
        raise ValueError(f"{argument} names {unknown[0]!r}, and the sources are {names}.")


def _limits(max_epochs: MaxEpochs, names: list[str]) -> list[int | float | None]:
    given = max_epochs if isinstance(max_epochs, Mapping) else dict.fromkeys(names, max_epochs)
    _refuse_unknown("max_epochs", given, names)
    return [None if given.get(name) is None else limit_of(f"max_epochs of {name!r}", given[name]) for name in names]


def _wrapped(name: str, source: object) -> ResumableStream:
    try:
        stream = source if isinstance(source, ResumableStream) else resumable(source)
    except TypeError as error:
        raise TypeError(f"Source {name!r}: {error}") from None
    if stream.run.loaded:
        raise ResumableError(f"Source {name!r} holds a loaded state, which the mix would lose. Load it into the mix.")
    refuse_schedules(stream.run.plan.root, "another mix")
    if gives_source_ids(stream.run.plan.root):
        raise ValueError(f"Source {name!r} has source_ids of its own. Ask for them in a pack after the outer mix.")
    return stream


def _as_source(node: Node, column: str) -> Node:
    if isinstance(node, Indexed) and not node.plain:
        return Convert(parents=(node,), transform=partial(_arrays_as_rows, column))
    return _as_inner(node)


def _arrays_as_rows(column: str, items: list[Row]) -> list[Row]:
    """The items of a token file are bare arrays."""
    return [
        {column: widened(item)} if isinstance(item, (np.ndarray, torch.Tensor)) and item.ndim else item
        for item in items
    ]


def _as_inner(node: Node) -> Node:
    if not has_mix(node):
        return node
    node = replace(node, parents=tuple(map(_as_inner, node.parents)))
    return replace(node, is_inner=True) if isinstance(node, Mix) else node


def _common(argument: str, values: list[T | None]) -> T | None:
    given = list(dict.fromkeys(value for value in values if value is not None))
    if len(given) > 1:
        raise ValueError(f"The sources were wrapped with different {argument}: {given}. A mix can have only one.")
    return given[0] if given else None


def _skips_bad(sources: Mapping[str, SkipBad]) -> SkipBad:
    """The stages above a mix treat a bad row as its own source would."""
    if all(each is True for each in sources.values()):
        return True
    inner = [each for each in sources.values() if not isinstance(each, bool)]
    return frozenset(name for name, each in sources.items() if each is True).union(*inner)


def _row_type(streams: Mapping[str, ResumableStream]) -> RowType:
    """Its features are those of all sources together, if all are known and agree."""
    types = [stream.row_type for stream in streams.values()]
    row_type = RowType(
        skips_bad=_skips_bad({name: stream.row_type.skips_bad for name, stream in streams.items()}),
        was_formatted=any(each.was_formatted or each.format_type for each in types),
    )
    if any(each.features is None for each in types):
        return row_type
    features = {name: feature for each in types for name, feature in each.features.items()}
    agree = all(features[name] == feature for each in types for name, feature in each.features.items())
    return row_type.with_features(features if agree else None)
