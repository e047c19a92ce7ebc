"""Checking the arguments of `pack`, and choosing its stage."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Integral, Real

from datasets import List, Value

from ..core.arguments import optional_number, whole_number
from ..core.node import Node
from ..hf.known_columns import Feature
from ..stages.bad_rows import SkipBad
from ..stages.marks import LABELS
from ..stages.pack.base import Pack
from ..stages.pack.best_fit import BestFit, default_window
from ..stages.pack.concatenate import Concatenate
from ..stages.pack.packing import EVERY_SOURCE, FROM_TOKENIZER, Packing, SpecialTokens
from ..stages.pack.rows import POSITION_IDS, SEGMENT_IDS, SOURCE_IDS
from ..stages.tokenize.base import Tokenize
from .mix_sources import names_of_sources

IDS = List(Value("int64"))
_LONGEST_ROW = 1 << 26


def pack(parent: Node, packing: Packing, strategy: str, window: int | None, skip_bad: SkipBad) -> Pack:
    """`packing` has the arguments as the user gave them."""
    packing, window = _checked(packing), optional_number("window", window, least=1)
    if strategy not in ("concatenate", "best_fit"):
        raise ValueError(f'strategy must be "concatenate" or "best_fit", and is {strategy!r}.')
    if strategy == "best_fit":
        window = window or default_window(packing.length)
        return BestFit(
            config=packing.config(window), parents=(parent,), packing=packing, skip_bad=skip_bad, window=window
        )
    if window is not None:
        raise ValueError('window needs strategy="best_fit".')
    return Concatenate(config=packing.config(None), parents=(parent,), packing=packing, skip_bad=skip_bad)


def _checked(packing: Packing) -> Packing:
    # A row's first token has no loss, so a row of one token would have nothing to learn.
    length = whole_number("length", packing.length, least=2 if packing.labels else 1)
    if length > _LONGEST_ROW:
        raise ValueError(
            f"length is {length:.3g}, as is the model_max_length of a tokenizer that has none. Pass the length of the "
            "model's context."
        )
    if not isinstance(packing.column, str):
        raise ValueError(f"column must be the name of a column, and is {packing.column!r:.60}.")
    if isinstance(end := packing.eos_token_id, (list, tuple)):
        raise ValueError(f"eos_token_id must be one id, and is {end!r:.60}. Choose the one that ends a document.")
    for name in ("labels", POSITION_IDS, SEGMENT_IDS):
        if getattr(packing, name) not in (True, False):
            raise ValueError(f"{name} must be True or False, and is {getattr(packing, name)!r:.60}.")
    if packing.overflow not in ("split", "truncate", "drop"):
        raise ValueError(f'overflow must be "split", "truncate" or "drop", and is {packing.overflow!r}.')
    if not isinstance(packing.columns, Mapping) or not all(isinstance(each, Real) for each in packing.columns.values()):
        raise ValueError(f'columns maps names to padding values, as in {{"labels": -100}}, and is {packing.columns!r}.')
    if made := [name for name in (packing.column, *_numberings(packing)) if name in packing.columns]:
        raise ValueError(f"pack makes the column {made[0]!r} itself. Leave it out of columns=.")
    return replace(
        packing,
        length=length,
        eos_token_id=end if end == FROM_TOKENIZER else optional_number("eos_token_id", end),
        pad_token_id=optional_number("pad_token_id", packing.pad_token_id),
        columns={name: _plain_number(padding) for name, padding in packing.columns.items()},
        labels=bool(packing.labels),
    )


def _plain_number(value: float) -> float:
    return int(value) if isinstance(value, Integral) else float(value)


def names_for_source_ids(parent: Node, source_ids: object) -> list[str]:
    if source_ids not in (True, False):
        raise ValueError(f"source_ids must be True or False, and is {source_ids!r:.60}.")
    if source_ids and not names_of_sources(parent):
        raise ValueError("source_ids=True numbers the sources of rs.mix, so this pack must come after the mix.")
    return names_of_sources(parent) if source_ids else []


def special_tokens_below(node: Node) -> SpecialTokens:
    stages = dict(_tokenizers_by_source(node, EVERY_SOURCE))
    encoders = {name: stage.encoder for name, stage in stages.items() if stage}
    ends = {name: encoder.eos_token_id for name, encoder in encoders.items() if encoder.eos_token_id is not None}
    if len(ends) == len(stages) and len(set(ends.values())) == 1:
        ends = {EVERY_SOURCE: next(iter(ends.values()))}
    paddings = [encoder.pad_token_id for encoder in encoders.values() if encoder.pad_token_id is not None]
    blanks = frozenset().union(*(stage.blank_tokens for stage in stages.values() if stage))
    return SpecialTokens(ends, next(iter(paddings), None), blanks)


def _tokenizers_by_source(node: Node, name: str) -> Iterator[tuple[str, Tokenize | None]]:
    """None stands for ids that were made elsewhere, and for rows that are packed already and so are no documents."""
    if isinstance(node, Tokenize):
        yield name, node
    elif node.parent_names:
        for own, parent in zip(node.parent_names, node.parents):
            yield from _tokenizers_by_source(parent, own)
    elif len(node.parents) == 1 and not isinstance(node, Pack):
        yield from _tokenizers_by_source(node.parents[0], name)
    else:
        yield name, None


def _numberings(packing: Packing) -> list[str]:
    wanted = {POSITION_IDS: packing.position_ids, SEGMENT_IDS: packing.segment_ids, SOURCE_IDS: packing.source_names}
    return [name for name, is_wanted in wanted.items() if is_wanted]


def features_of(packing: Packing) -> dict[str, Feature]:
    features = {packing.column: IDS}
    for name, padding in packing.columns.items():
        features[name] = List(Value("float32")) if isinstance(padding, float) and name != LABELS else IDS
    if packing.labels:
        features.setdefault(LABELS, IDS)
    return features | dict.fromkeys(_numberings(packing), IDS)
