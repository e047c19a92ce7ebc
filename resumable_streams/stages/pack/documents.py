"""What both strategies of `pack` share: making documents of rows, and packed rows of documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from ...core.block import Row
from ...core.counters import CUT, DROPPED, PACKED, PADDED
from ...core.origins import Counted, Divided, Origin, Part, error_at
from ...errors import ResumableError, warn

IGNORED_LABEL = -100
LABELS = "labels"
_USUAL_MASKS = {LABELS: IGNORED_LABEL, "loss_mask": 0, "completion_mask": 0, "assistant_masks": 0}
Array = npt.NDArray[Any]


class Fragment:
    """All or part of a document: its tokens and the columns that run along them."""

    __slots__ = ("arrays", "start", "stop", "whole")

    def __init__(self, arrays: Sequence[Array], whole: Divided, start: int, stop: int) -> None:
        self.arrays, self.whole, self.start, self.stop = arrays, whole, start, stop

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> "Fragment":
        start, stop, _ = part.indices(self.stop - self.start)
        return Fragment(self.arrays, self.whole, self.start + start, self.start + stop)

    def __iter__(self) -> Any:
        """As the origins of a block of tokens, a fragment has one origin for all of them."""
        return iter([Part(self.whole, len(self))] if len(self) else [])


@dataclass(frozen=True, kw_only=True)
class Packing:
    length: int
    column: str
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    overflow: Literal["split", "truncate", "drop"] = "split"
    columns: Mapping[str, float] = field(default_factory=dict)
    """The columns that run along the tokens, with their padding values."""
    labels: bool = False
    position_ids: bool = False
    segment_ids: bool = False

    def document(self, row: Row, origin: Origin) -> tuple[Fragment, int]:
        """The row's tokens that are to be packed, and how many others it has."""
        row = {self.column: row} if isinstance(row, np.ndarray) else row  # the items of a token file
        tokens = self._tokens(row)
        arrays = [tokens, *(self._along(row, origin, name, len(tokens)) for name in self.columns)]
        if self.eos_token_id is not None:
            ends = [self.eos_token_id, *map(self._at_eos, self.columns, arrays[1:])]
            arrays = [np.concatenate((array, np.array([end], array.dtype))) for array, end in zip(arrays, ends)]
        size = kept = len(arrays[0])
        if size > self.length and self.overflow != "split":
            kept = self.length if self.overflow == "truncate" else 0
        return Fragment(arrays, Divided(origin, kept), 0, kept), size - kept

    def _tokens(self, row: Row) -> Array:
        if self.column not in row:
            raise ResumableError(f"pack needs the column {self.column!r}, and the row has {list(row)}. Tokenize first.")
        tokens = np.asarray(row[self.column])
        if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
            raise ResumableError(
                f"pack needs a flat list of token ids in {self.column!r}, and got {str(row[self.column])[:60]}."
            )
        return tokens.astype(np.int64, copy=False)

    def _along(self, row: Row, origin: Origin, name: str, size: int) -> Array:
        """int64, or float32 if its padding value is a float. The type must not depend on a row's values."""
        values, is_float = np.asarray(row.get(name)), isinstance(self.columns[name], float)
        if values.shape != (size,) or (size and values.dtype.kind not in "biuf"):
            found = f"has {len(values):,} of {values.dtype}" if values.ndim == 1 else f"has {row.get(name)!r:.60}"
            problem = f"pack needs a number here for each of the {size:,} tokens, and the row {found}."
            raise error_at(origin, problem + " Give every source this column, with a map.", name)
        if values.dtype.kind == "f" and not is_float and (values % 1).any():
            raise error_at(origin, "these are fractions. Give pack a float, such as 0.0, as their padding value.", name)
        return values.astype(np.float32 if is_float else np.int64, copy=False)

    def _at_eos(self, name: str, values: Array) -> float:
        """A document's end is learned if its last token is."""
        if not len(values):
            return self.columns[name]
        is_label = name == LABELS and values[-1] != IGNORED_LABEL
        return self.eos_token_id or 0 if is_label else values[-1].item()

    def warn_of_lost_masks(self, row: Row) -> None:
        for name, masked in _USUAL_MASKS.items() if isinstance(row, Mapping) else ():
            is_dropped = name not in self.columns and name != self.column
            if is_dropped and isinstance(values := row.get(name), (list, np.ndarray)) and masked in values:
                warn(f"pack drops the column {name!r}, which masks tokens. Pass columns={{{name!r}: {masked}}}.")

    def row(self, fragments: Sequence[Fragment], dropped: int) -> tuple[Row, Origin]:
        """The packed row, padded if need be. It also counts `dropped` tokens, which have no row of their own."""
        lengths = [fragment.stop - fragment.start for fragment in fragments]
        size = sum(lengths)
        row, starts = {}, [0, *accumulate(lengths)]
        for number, (name, value) in enumerate({self.column: self.padding_token, **self.columns}.items()):
            parts = [fragment.arrays[number][fragment.start : fragment.stop] for fragment in fragments]
            if size < self.length:
                parts.append(np.full(self.length - size, value, parts[0].dtype))
            row[name] = np.concatenate(parts)
        if self.labels:  # no document is predicted from the one before it
            row[LABELS] = row.get(LABELS, row[self.column]).copy()
            row[LABELS][starts[:-1]] = row[LABELS][size:] = IGNORED_LABEL
        if self.position_ids:  # the padding is a document of its own
            row["position_ids"] = np.arange(self.length) - np.repeat(starts, [*lengths, self.length - size])
        if self.segment_ids:
            row["segment_ids"] = np.repeat([*range(1, len(fragments) + 1), 0], [*lengths, self.length - size])
        return row, self._origin(fragments, size, dropped)

    @property
    def padding_token(self) -> int:
        return (self.eos_token_id or 0) if self.pad_token_id is None else self.pad_token_id

    def _origin(self, fragments: Sequence[Fragment], size: int, dropped: int) -> Origin:
        later = [len(fragment) for fragment in fragments if fragment.start]
        origin: Origin = [Part(fragment.whole, len(fragment)) for fragment in fragments]
        for counter, tokens in ((PADDED, self.length - size), (CUT, sum(later)), (DROPPED, dropped)):
            origin = Counted(origin, counter, tokens, rows=0) if tokens else origin
        return Counted(origin, PACKED, size, rows=len(fragments) - len(later))
