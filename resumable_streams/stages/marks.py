"""The columns by which a row says which of its tokens get a loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from .bad_rows import UnusableRowError

Array = npt.NDArray[Any]

IGNORED_LABEL = -100
LABELS, ATTENTION_MASK = "labels", "attention_mask"
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
"""A token gets a loss unless one of these is 0 for it, or its label is -100."""
MARKS = frozenset([LABELS, *LOSS_MASKS])


_NARROW = frozenset([np.dtype(np.uint16), np.dtype(np.uint32)])


class StaleMark(list[int]):
    """Stands, empty, for a mark that was made for other ids than the row has now."""


def is_sequence(value: object) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim > 0)


def as_array(value: object) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.detach().float() if value.is_floating_point() else value).numpy()  # NumPy has no bfloat16
    try:
        return np.asarray(value)
    except ValueError:  # lists of different lengths
        return np.asarray(None)


def numbers_along(row: Mapping[str, object], name: str, size: int) -> Array:
    """The column, which must have a number for each of the `size` tokens."""
    if isinstance(row.get(name), StaleMark):
        problem = (
            "this masks some of the input_ids that the row came with, and tokenize has made other ids. Pack those "
            f"ids without tokenize, or call remove_columns({name!r}) for a loss on every token"
        )
        raise UnusableRowError(name, problem)
    values = as_array(row.get(name))
    if values.shape != (size,) or (size and values.dtype.kind not in "biuf"):
        found = f"has {len(values):,} of {values.dtype}" if values.ndim == 1 else f"has {row.get(name)!r:.60}"
        raise UnusableRowError(name, f"this needs a number for each of the {size:,} tokens, and the row {found}")
    return values


def mark_in(row: Mapping[str, object], name: str, size: int, *, strict: bool) -> Array | None:
    """None if the row has no such mark. Without `strict`, also if the column does not fit the tokens."""
    value = row.get(name)
    if value is None or (name == LABELS and _is_a_class(value)):
        return None
    try:
        return numbers_along(row, name, size)
    except UnusableRowError:
        if strict:
            raise
        return None


def _is_a_class(labels: Any) -> bool:
    """Corpora also keep a document's class or its tags under that name."""
    return not is_sequence(labels) or (len(labels) > 0 and isinstance(labels[0], str))


def labels_of(row: Mapping[str, object], tokens: Array, *, strict: bool) -> Array:
    """The row's labels, or else its tokens, with -100 wherever a mask is 0. Without marks it is `tokens` itself."""
    own = mark_in(row, LABELS, len(tokens), strict=strict)
    labels = tokens if own is None else own.astype(np.int64, copy=False)
    for name in LOSS_MASKS:
        if (mask := mark_in(row, name, len(tokens), strict=strict)) is not None:
            labels = np.where(mask != 0, labels, IGNORED_LABEL)
    return labels


def without_stale_marks(row: Mapping[str, object], old_tokens: object) -> dict[str, object]:
    """For a row whose ids have been replaced. A mark that masks nothing is removed, and any other cannot be used."""
    kept = {name: value for name, value in row.items() if name != ATTENTION_MASK}
    old = as_array(old_tokens)
    for name in MARKS:
        if old.ndim == 1 and (mark := mark_in(row, name, len(old), strict=False)) is not None:
            is_real = mark_in(row, ATTENTION_MASK, len(old), strict=False)
            is_masked = mark == (IGNORED_LABEL if name == LABELS else 0)
            if is_masked[slice(None) if is_real is None else is_real != 0].any():
                kept[name] = StaleMark()
            else:
                del kept[name]
    return kept


def widened(tokens: Any) -> Any:
    """Token files hold uint16 or uint32, which no embedding takes. Anything else is given back as it is."""
    if isinstance(tokens, np.ndarray):
        return np.array(tokens, np.int64) if tokens.ndim == 1 and tokens.dtype in _NARROW else tokens
    if isinstance(tokens, torch.Tensor) and tokens.ndim == 1 and tokens.dtype in (torch.uint16, torch.uint32):
        return tokens.long()
    return tokens
