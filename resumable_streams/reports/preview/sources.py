"""What a sample tells of one pass over each source."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...core.sample import Budget, Sample, Total
from ...errors import ResumableError
from ...ledger.counters import NONE, PACKED, SOURCE, added, amounts_of
from ...ledger.origins import Counted
from ...sources.base import sources_in
from ...stages.counting import sample_of
from ...stages.mix.source import tokens_in
from ...stages.pack.base import packings_in
from .findings import QUANTILES
from .recipe import Recipe

_GOOD_ENOUGH, _MOST_TIMES, _SECONDS = 0.01, 8, 8.0
_ROWS_TRIED = 24_000  # of all sources together, in the stages above the mix


class SampledSource(NamedTuple):
    sample: Sample
    """Some of the sampled rows, in a random order."""
    sampled: int
    rows: Total
    tokens: Total
    """Where the mix counts them. If they are made later, there."""
    counted: float
    """Those of the documents that no later stage drops."""
    spread: float
    """The root mean square of the documents' lengths, over their mean."""
    rows_out: float
    tokens_out: float
    """Without padding."""
    lengths: Sequence[int]

    @property
    def error(self) -> float:
        return max(each.error / max(1, each.value) for each in (self.rows, self.tokens))

    def error_of_part(self, limit: float | None, epochs: float) -> float:
        """In passes. The last pass of `max_epochs=2.5` has about half of the rows, and they may be long or short."""
        part = (limit or 0) % 1 if epochs > int(limit or 0) else 0
        return 2 * self.spread * math.sqrt(part * (1 - part) / max(1, self.rows.value))


def sampled_sources(recipe: Recipe, column: str) -> dict[str, SampledSource]:
    """They get the sample of `estimate`. Those that it leaves in doubt get a larger one, as far as time allows."""
    budget = Budget().shared_by(sum(len(sources_in(node)) for node in recipe.sources.values()))
    found, seconds = {}, []
    for name in recipe.sources:
        start = time.perf_counter()
        found[name] = _sampled(recipe, name, column, budget)
        seconds.append(time.perf_counter() - start)
    doubtful = [name for name in found if found[name].error > _GOOD_ENOUGH]
    end = time.perf_counter() + _SECONDS - sum(seconds)
    for number, name in enumerate(doubtful):
        # The first samples also pay for loading the tokenizer's engine, so the fastest tell most.
        room = (end - time.perf_counter()) / (len(doubtful) - number) / statistics.median_low([*seconds, min(seconds)])
        if room >= 2:
            found[name] = _sampled(recipe, name, column, budget.shared_by(1 / min(room, _MOST_TIMES)))
    return found


def _sampled(recipe: Recipe, name: str, column: str, budget: Budget) -> SampledSource:
    whole = sample_of(recipe.sources[name].on_scratch(), budget)
    if not whole.rows:
        raise ResumableError(f"The sample of {name!r} gives no rows. Check its files and filters.")
    sizes, count = sizes_in(whole, column), len(whole.rows)
    whole = replace(whole, origins=[Counted(origin, SOURCE + name, size) for origin, size in zip(whole.origins, sizes)])
    most = _ROWS_TRIED // len(recipe.sources) if any(sizes) else count
    tried = with_rows(whole, random.Random(0).sample(range(count), min(count, max(1, most))))
    samples = recipe.through_stages(tried)
    out, later = samples[-1], [sizes_in(each, column) for each in samples]
    packs = [number for number, node in enumerate(recipe.above) if packings_in(node)]
    lengths = later[packs[0] if packs else -1]
    if any(sizes):
        tokens = _total(whole, sizes)
        scale = tokens.value / (_total(tried, later[0]).value or 1)
        counted = _total(out, _counted(out, SOURCE + name)).value * scale
    else:
        tokens, scale = next((_total(each, own) for each, own in zip(samples, later) if any(own)), Total(0, 0)), 1.0
        counted = tokens.value
    real = _counted(out, PACKED) if packs else later[-1]
    return SampledSource(
        sample=tried,
        sampled=count,
        rows=whole.total(),
        tokens=tokens,
        counted=counted,
        spread=float(np.sqrt(np.mean(np.square(lengths))) / np.mean(lengths)) if any(lengths) else 1.0,
        rows_out=out.total().value * count / len(tried.rows),
        tokens_out=_total(out, real).value * scale,
        lengths=np.quantile(lengths, QUANTILES).round().astype(int).tolist() if any(lengths) else [],
    )


def sizes_in(sample: Sample, column: str) -> list[int]:
    return [tokens_in(row, column) for row in sample.rows]


def _counted(sample: Sample, counter: str) -> list[float]:
    return [added({}, [amounts_of(origin)]).get(counter, NONE)[1] for origin in sample.origins]


def with_rows(sample: Sample, numbers: Sequence[int]) -> Sample:
    return replace(sample, rows=[sample.rows[i] for i in numbers], origins=[sample.origins[i] for i in numbers])


def _total(sample: Sample, sizes: Sequence[float]) -> Total:
    return replace(sample, rows=list(sizes)).total(lambda size: size)
