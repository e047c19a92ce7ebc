"""Checking the arguments of `pack`, and choosing its stage."""

from collections.abc import Mapping
from numbers import Real

from datasets import List, Value

from ..core.node import Node
from ..hf.known_columns import Feature
from ..stages.pack.best_fit import BestFit, default_window
from ..stages.pack.concatenate import Pack
from ..stages.pack.documents import LABELS, Packing

IDS = List(Value("int64"))


def pack(parent: Node, packing: Packing, strategy: str, window: int | None) -> Node:
    if packing.length < 1:
        raise ValueError(f"length must be at least 1, and is {packing.length}.")
    if packing.overflow not in ("split", "truncate", "drop"):
        raise ValueError(f'overflow must be "split", "truncate" or "drop", and is {packing.overflow!r}.')
    if not isinstance(packing.columns, Mapping) or not all(isinstance(each, Real) for each in packing.columns.values()):
        raise ValueError(f'columns maps names to padding values, as in {{"labels": -100}}, and is {packing.columns!r}.')
    if made := [name for name in (packing.column, *_numberings(packing)) if name in packing.columns]:
        raise ValueError(f"pack makes the column {made[0]!r} itself. Leave it out of columns=.")
    if strategy not in ("concatenate", "best_fit"):
        raise ValueError(f'strategy must be "concatenate" or "best_fit", and is {strategy!r}.')
    if window is not None and (window < 1 or strategy != "best_fit"):
        raise ValueError(f'window must be at least 1, and needs strategy="best_fit". Got {window} and {strategy!r}.')
    if strategy == "concatenate":
        return Pack(parents=(parent,), packing=packing)
    return BestFit(parents=(parent,), packing=packing, window=window or default_window(packing.length))


def _numberings(packing: Packing) -> list[str]:
    wanted = {"position_ids": packing.position_ids, "segment_ids": packing.segment_ids}
    return [name for name, is_wanted in wanted.items() if is_wanted]


def features_of(packing: Packing) -> dict[str, Feature]:
    features = {packing.column: IDS}
    for name, padding in packing.columns.items():
        features[name] = List(Value("float32")) if isinstance(padding, float) else IDS
    if packing.labels:
        features.setdefault(LABELS, IDS)
    return features | dict.fromkeys(_numberings(packing), IDS)
