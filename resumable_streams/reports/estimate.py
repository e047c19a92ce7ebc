"""`stream.estimate()`: a sample of each source goes through the stages, and stands for the whole."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from ..core.node import Node, nodes_in
from ..core.sample import Budget, Sample, Total
from ..sources.base import sources_in
from ..stages.counting import sample_of
from ..stages.mix.config import MixConfig
from ..stages.mix.source import tokens_in
from ..stages.pack.base import packings_in
from ..stages.pack.packing import PackConfig
from ..stages.tokenize.base import TOKENS


class Estimate(NamedTuple):
    """Of one epoch. Both counts are `math.inf` for a stream without an end."""

    rows: float
    tokens: float | None
    """None if the rows have no tokens. After `pack` it includes the padding."""
    rows_error: float
    tokens_error: float | None
    """The true count lies this near in about 19 cases of 20, if the sampled places are like the rest."""
    sources: Mapping[str, "Estimate"] = MappingProxyType({})
    """One pass over each source of a mix, by name."""


def estimate(root: Node, lanes: int) -> Estimate:
    sources: dict[str, Estimate] = {}

    def note(node: Node, samples: list[Sample]) -> None:
        for name, sample in zip(node.parent_names, samples):
            sources[name] = _estimate_of(sample, token_column(node))

    sample = sample_of(root, Budget().shared_by(len(sources_in(root))), note)
    found = _estimate_of(sample, token_column(root))
    packings = packings_in(root)
    if packings and lanes > 1:  # each lane has a last row of its own, which is padded or dropped
        tokens_error = None if found.tokens_error is None else found.tokens_error + lanes * packings[0].length
        found = found._replace(rows_error=found.rows_error + lanes, tokens_error=tokens_error)
    return found._replace(sources=sources)


def token_column(root: Node) -> str:
    configs = (node.config for node in nodes_in(root))
    return next((each.column for each in configs if isinstance(each, (PackConfig, MixConfig))), TOKENS)


def _estimate_of(sample: Sample, column: str) -> Estimate:
    def rounded(total: Total) -> Total:
        if sample.is_endless and sample.rows:
            return Total(math.inf, 0)
        return Total(round(total.value), round(total.error))

    rows = rounded(sample.total())
    rows_error = 0 if sample.known_rows else rows.error
    if not any(isinstance(row, Mapping) and column in row for row in sample.rows):
        return Estimate(rows.value, None, rows_error, None)
    tokens = rounded(sample.total(lambda row: tokens_in(row, column)))
    return Estimate(rows.value, tokens.value, rows_error, tokens.error)
