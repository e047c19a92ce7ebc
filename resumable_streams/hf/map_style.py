"""Map-style data as a source."""

import copy
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import datasets
import numpy as np
import pyarrow as pa
import torch

from ..core.digest import exact_part
from ..core.node import Node
from ..core.plan import Plan
from ..core.scratch import state_of, with_generators
from ..core.shuffling import Shuffling
from ..randomness import key_of, seeded
from ..sources.config import ContentSample
from ..sources.indexed import Indexed, IndexedConfig
from .known_columns import features_summary

_SAMPLES, _LOADED_TWICE = 8, 3
_MOST_CHOICES = 20_000
_LONGEST = 64  # characters or list items of a value that count


def is_map_style(dataset: object) -> bool:
    if isinstance(dataset, (str, bytes, Mapping)) or not hasattr(dataset, "__len__"):
        return False
    # An iterable dataset of torch inherits a __getitem__ that only raises.
    return getattr(type(dataset), "__getitem__", None) not in (None, torch.utils.data.Dataset.__getitem__)


def indexed(dataset: Any) -> Indexed:
    is_table = isinstance(dataset, datasets.Dataset)
    plain = is_table and dataset.format["type"] is None and not any(dataset.features._column_requires_decoding.values())
    config = IndexedConfig(items=len(dataset), content_sample=_content_sample_of(dataset))
    return Indexed(config=config, dataset=dataset, plain=plain)


def _content_sample_of(dataset: Any) -> ContentSample | None:
    count = len(dataset)
    places = [count * sample // _SAMPLES for sample in range(_SAMPLES)] if count else []
    if isinstance(dataset, np.ndarray) and dataset.dtype.kind in "iu":
        return ContentSample(content=_hash([np.ravel(dataset[place])[:_LONGEST].tolist() for place in places]))
    if not isinstance(dataset, datasets.Dataset):
        return _sample_of_items(dataset, places)
    stored = places if dataset._indices is None else [dataset._indices.column(0)[place].as_py() for place in places]
    table = dataset.data.select([each.name for each in dataset.data.schema if _is_plain(each.type)])
    rows = [row for place in stored for row in table.slice(place, 1).to_pylist()]
    # A string with a slash may be a path, which changes when the data moves.
    values = [_head(value) for row in rows for value in row.values() if not _may_be_a_path(value)]
    sample = ContentSample(content=_hash(values))
    if stored != places:
        sample["order"] = _hash(stored)
        if not values:
            sample["blind"] = True
    if dataset.format["type"] == "custom" and _transform_varies(dataset, places):
        sample["varies"] = True
    return sample


def _transform_varies(dataset: datasets.Dataset, places: list[int]) -> bool:
    """For `set_transform`."""
    scratch = copy.copy(dataset)
    scratch._format_kwargs, generators = with_generators(dataset._format_kwargs)
    items = _load_twice(scratch, generators, places[:_LOADED_TWICE])
    return items is not None and items.varies


class _SampledItems(NamedTuple):
    exact_parts: list[object]
    varies: bool


def _load_twice(scratch: Any, generators: list[object], places: list[int]) -> _SampledItems | None:
    def part_of(place: int) -> object:
        with seeded(place, mersenne=True):
            return exact_part(scratch[place])

    try:
        first = list(map(part_of, places[:_LOADED_TWICE])), list(map(state_of, generators))
        parts = list(map(part_of, places[:_LOADED_TWICE]))
        varies = first != (parts, list(map(state_of, generators)))
        return _SampledItems(parts + list(map(part_of, places[_LOADED_TWICE:])), varies)
    except Exception:  # reading reports it, after the rows before it
        return None


def _sample_of_items(dataset: Any, places: list[int]) -> ContentSample | None:
    scratch, generators = (dataset, []) if type(dataset) in (list, tuple) else with_generators(dataset)
    if (items := _load_twice(scratch, generators, places)) is None:
        return None
    (parts, varies), stored = items, _stored_places(dataset, places)
    sample = ContentSample(content=_hash([None if varies else parts, stored]))
    if stored != places:
        sample["order"] = _hash(stored)
    if varies:
        sample["varies"] = True
    return sample


def _stored_places(dataset: Any, places: list[int]) -> list[int]:
    while isinstance(dataset, torch.utils.data.Subset):
        dataset, places = dataset.dataset, [int(dataset.indices[place]) for place in places]
    return places


def _is_plain(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return bool(pa.types.is_integer(kind.value_type))
    return bool(pa.types.is_integer(kind) or pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _may_be_a_path(value: object) -> bool:
    return isinstance(value, str) and "/" in value[:_LONGEST]


def _head(value: object) -> object:
    return value[:_LONGEST] if isinstance(value, (str, list)) else value


def _hash(values: object) -> str:
    return f"{key_of(str(values)):016x}"


def as_trainer_had_it(plan: Plan, saved: Node, features: str | None, seed: int) -> Plan:
    """Trainer shuffles map-style data that it wraps itself, and first removes the columns that the model lacks."""
    root = plan.root
    if not (isinstance(root, Indexed) and isinstance(saved, Indexed)):
        return plan
    if plan.features != features and (narrow := _with_features(root, features)):
        root, plan = narrow, replace(plan, features=features)
    if saved.is_shuffled and not root.is_shuffled:
        return replace(plan, root=root.shuffled(Shuffling(seed)))
    return replace(plan, root=root)


def _with_features(source: Indexed, features: str | None) -> Indexed | None:
    """`source`, described without the columns that Trainer removed. None if no choice of them gives `features`."""
    if not (isinstance(source.dataset, datasets.Dataset) and features):
        return None
    own = source.dataset.features
    # A summary spells out its first columns only, so the later ones are found by trying.
    spelt, choices = features.partition("... (")[0], deque([cast(list[str], [])])
    for _ in range(_MOST_CHOICES):
        if not choices:
            break
        names = choices.popleft()
        summary = features_summary(datasets.Features({name: own[name] for name in names})) or ""
        if summary == features:
            sample = _content_sample_of(source.dataset.remove_columns(list(own.keys() - names)))
            return replace(source, config=source.config.but(content_sample=sample))
        if summary.startswith(spelt) or spelt.startswith(summary):
            later = list(own)[list(own).index(names[-1]) + 1 :] if names else own
            choices.extend([*names, name] for name in later)
    return None
