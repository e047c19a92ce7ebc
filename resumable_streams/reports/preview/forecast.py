"""Making a preview: a sample of each source goes through the stages, and the schedule is followed by arithmetic."""

import math
from collections.abc import Mapping
from itertools import cycle, groupby, islice
from numbers import Real

import numpy as np

from ...core.block import Row
from ...core.node import Node
from ...core.sample import Sample
from ...ledger.counters import CUT, DROPPED, NONE, PACKED, PADDED, added, amounts_of, mix_names
from ...sources.base import sources_in
from ...stages.marks import IGNORED_LABEL, as_array, labels_of
from ...stages.mix.source import tokens_in
from ...stages.pack.base import packings_in
from ...stages.tokenize.base import tokenizers_in
from ..estimate import token_column
from .course import Course, Pass
from .findings import DecodedRow, Piece, SourcePreview
from .preview import Preview
from .recipe import Recipe
from .sources import sampled_sources, sizes_in, with_rows

_TRIAL_ROWS, _TRIAL_TOKENS, _MOST_TRIAL_ROWS = 384, 1 << 20, 30_000
_WHOLE_WINDOWS = 0.7  # of the trial's packed rows; the last ones have padding that a long run has not
_ROWS_SHOWN, _TOKENS_SHOWN = 4, 512
_NO_END = 1e24


def preview(root: Node, lanes: int, tokens: float | None, rows: float | None) -> Preview:
    for name, amount in (("tokens", tokens), ("rows", rows)):
        if amount is not None and not (isinstance(amount, Real) and 1 <= float(amount) < math.inf):
            raise ValueError(f"{name} must be a number of at least 1, such as 100e9, and is {amount!r:.60}.")
    if tokens and rows:
        raise ValueError("Pass tokens= or rows=, and not both.")
    return _Forecast(root, lanes).preview(tokens, rows)


class _Forecast:
    def __init__(self, root: Node, lanes: int) -> None:
        self._root, self._lanes, self._recipe, self._column = root, lanes, Recipe.of(root), token_column(root)
        self._length = next((each.length for each in packings_in(root)), None)
        self._sources = sampled_sources(self._recipe, self._column)
        self._has_tokens = any(each.tokens_out for each in self._sources.values())

    def _passes(self, filled: float, *, counts_rows: bool) -> dict[str, Pass]:
        """`filled` is the share of a packed row that is no padding."""
        passes = {}
        for name, each in self._sources.items():
            cost = each.tokens_out / filled
            if counts_rows:
                cost = cost / self._length if self._length else each.rows_out
            units = each.tokens if self._recipe.by == "tokens" else each.rows
            passes[name] = Pass(units.value, each.counted, cost, each.sample.is_endless)
        return passes

    def preview(self, tokens: float | None, rows: float | None) -> Preview:
        if tokens and not self._has_tokens:
            raise ValueError(f"The rows have no tokens in {self._column!r}. Tokenize the stream, or pass rows=.")
        if rows and self._length:
            tokens, rows = rows * self._length, None
        counts_rows, wanted = bool(rows) or not self._has_tokens, tokens or rows
        # How well rows pack depends on the mixture, and the mixture a little on the padding.
        trial = self._trial(self._course(self._passes(1.0, counts_rows=counts_rows), wanted))
        out = trial[-1]
        counts = added({}, map(amounts_of, out.origins[: math.ceil(_WHOLE_WINDOWS * len(out.rows))]))
        packed, padded, cut, dropped = (counts.get(name, NONE)[1] for name in (PACKED, PADDED, CUT, DROPPED))
        passes = self._passes(packed / (packed + padded) if packed else 1.0, counts_rows=counts_rows)
        row_cost = 1 if counts_rows else float(np.mean(sizes_in(out, self._column) or [0]))
        course = self._course(passes, wanted, most=self._recipe.most_rows(trial) * max(1, row_cost))
        rows_out, tokens_out = (
            sum(epochs * getattr(self._sources[name], field) for name, epochs in course.epochs.items())
            for field in ("rows_out", "tokens_out")
        )
        return Preview(
            tokens=round(tokens_out if counts_rows else course.length) if self._has_tokens else None,
            rows=round(course.length / self._length if self._length else rows_out),
            ends_early=bool(wanted and course.length < wanted * (1 - 1e-9)),
            sources=self._by_source(passes, course, is_all=not wanted),
            stretches=course.stretches,
            padded=padded / (packed + padded) if packed else None,
            cut=cut / packed if packed else None,
            dropped=dropped / (packed + dropped) if packed else None,
            decoded=self._decoded(out),
            sampled=sum(each.sampled for each in self._sources.values()),
        )

    def _course(self, passes: Mapping[str, Pass], wanted: float | None, most: float = math.inf) -> Course:
        """Without a budget, a stream that has no end runs for as long as all its sources are together."""
        if not wanted and most == math.inf and self._root.known_size.is_endless:
            wanted = sum(each.cost for each in passes.values())
        return Course(self._recipe, passes, min(wanted or _NO_END, most))

    def _trial(self, course: Course) -> list[Sample]:
        """Some rows in the run's mixture, before and after each stage above the mix."""
        rows = {name: epochs * self._sources[name].rows.value for name, epochs in course.epochs.items()}
        tokens = sum(epochs * self._sources[name].tokens_out for name, epochs in course.epochs.items())
        wanted = max(_TRIAL_TOKENS, _TRIAL_ROWS * (self._length or 0))
        scale = min(wanted / max(1, tokens), _MOST_TRIAL_ROWS / max(1, sum(rows.values())))
        parts = []
        for name, source in self._sources.items():
            sample, count = source.sample, max(math.ceil(rows[name] * scale), _ROWS_SHOWN if rows[name] else 0)
            parts.append(with_rows(sample, list(islice(cycle(range(len(sample.rows))), count))))
        return self._recipe.through_stages(Sample.mixed(parts))

    def _by_source(self, passes: Mapping[str, Pass], course: Course, *, is_all: bool) -> dict[str, SourcePreview]:
        """An error is how far a figure moves if all sources are larger or smaller by theirs."""
        errors = {name: each.tokens if self._has_tokens else each.rows for name, each in self._sources.items()}
        parts = {name: min(0.9, total.error / max(1, total.value)) for name, total in errors.items()}
        others = [{name: each.times(1 + sign * parts[name]) for name, each in passes.items()} for sign in (-1, 1)]
        has_end = is_all and not self._root.known_size.is_endless
        courses = [Course(self._recipe, each, _NO_END if has_end else course.length) for each in others]
        found = {}
        for name, epochs in course.epochs.items():
            tokens = epochs * passes[name].tokens
            moved = max(abs(other.epochs[name] * own[name].tokens - tokens) for other, own in zip(courses, others))
            moved += passes[name].tokens * self._sources[name].error_of_part(self._recipe.max_epochs[name], epochs)
            orders = (source.mixing(self._lanes) for source in sources_in(self._recipe.sources[name]))
            found[name] = SourcePreview(
                tokens=round(tokens),
                tokens_error=round(max(moved, tokens * parts[name] if self._recipe.by == "rows" else 0)),
                share=epochs * passes[name].cost / max(1e-9, course.length),
                epochs=epochs,
                epochs_error=max(abs(other.epochs[name] - epochs) for other in courses),
                first_epoch_ends=course.first_epoch_ends.get(name),
                leaves=course.leaves.get(name),
                lengths=self._sources[name].lengths,
                order="; ".join(dict.fromkeys(orders)),
            )
        return found

    def _decoded(self, out: Sample) -> list[DecodedRow]:
        """One row that begins with each source, and then others."""
        sources = [mix_names(origin)[0] for origin in out.origins]
        firsts = [sources.index(name) for name in self._sources if name in sources]
        chosen = list(dict.fromkeys([*firsts, *range(min(2, len(sources)))]))[:_ROWS_SHOWN]
        return [DecodedRow(sources[index], self._pieces(out.rows[index])) for index in chosen]

    def _pieces(self, row: Row) -> list[Piece]:
        if not tokens_in(row, self._column) or (tokens := as_array(row[self._column])).dtype.kind not in "iu":
            return [Piece(repr(row)[: 4 * _TOKENS_SHOWN], has_loss=False)]
        labels = labels_of(row, tokens.astype(np.int64), strict=False)
        encoders = [each.encoder for each in tokenizers_in(self._root)]
        pieces = []
        pairs = zip(tokens[:_TOKENS_SHOWN].tolist(), (labels != IGNORED_LABEL).tolist())
        for has_loss, group in groupby(pairs, lambda pair: pair[1]):
            ids = [token for token, _ in group]
            text = encoders[0].text_of(ids) if encoders and min(ids) >= 0 else None
            pieces.append(Piece("".join(f" {token}" for token in ids) if text is None else text, has_loss))
        return pieces
