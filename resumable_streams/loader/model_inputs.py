"""Collating rows of tokens so that the model gets what the rows say: their loss, and documents that stay apart.

The collators of transformers know nothing of either. One overwrites the rows' labels with their tokens, and most add an
attention mask, which makes a model ignore the restarts of `position_ids`. Nothing here imports transformers.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..core.block import Row
from ..core.node import Node
from ..errors import ResumableError
from ..stages.marks import (
    ATTENTION_MASK,
    IGNORED_LABEL,
    LABELS,
    LOSS_MASKS,
    MARKS,
    Array,
    as_array,
    labels_of,
    mark_in,
    widened,
)
from ..stages.pack.base import gives_source_ids, packings_in
from ..stages.pack.rows import NO_SOURCE, POSITION_IDS, SOURCE_IDS
from ..stages.tokenize.base import TOKENS, tokenizers_in
from .default_collation import CollationError, collate_by_default

CollateFn = Callable[[list[Row]], object]
Batch = MutableMapping[str, Any]

_LANGUAGE_MODELLING = "DataCollatorForLanguageModeling"  # TRL's has the same name
_PADDING = "DataCollatorWithPadding"
_FLATTENING = "DataCollatorWithFlattening"
_TRL = "TRL"


@dataclass(frozen=True)
class ModelInputs:
    """A `collate_fn` around the user's, or around the default collation if `function` is None."""

    function: CollateFn | None
    has_own_labels: bool
    """Whether `pack` or `tokenize_chat` made the rows' labels."""
    keeps_apart: bool
    """Whether the rows' `position_ids` are to keep their documents apart."""
    for_transformers: bool = False
    """Whether the batches are known to go to a model of transformers, whatever `function` is."""
    model_takes_use_cache: bool = True
    ignored_marks: frozenset[str] = frozenset()
    """Those that a trainer's settings switch off."""
    end_tokens: frozenset[int] = frozenset()
    """Those that end a document or a turn, and that a collator may take for padding."""
    has_source_ids: bool = False

    @classmethod
    def of(cls, function: CollateFn | None, root: Node) -> "ModelInputs":
        if isinstance(function, ModelInputs):  # a trainer's, which knows the model
            return function
        packings, tokenizers = packings_in(root), tokenizers_in(root)
        has_own_labels = bool(packings) or any(each.config.chat_template for each in tokenizers)
        ends = {each.encoder.eos_token_id for each in tokenizers}
        ends |= {each.eos_token_id for each in packings if isinstance(each.eos_token_id, int)}
        return cls(
            function,
            has_own_labels,
            keeps_apart=any(each.position_ids for each in packings),
            end_tokens=frozenset(token for token in ends if token is not None),
            has_source_ids=gives_source_ids(root),
        )

    @cached_property
    def _innermost(self) -> object:
        """Trainer wraps its collator in one that removes columns."""
        function = self.function
        while hasattr(function, "data_collator"):
            function = function.data_collator  # type: ignore[union-attr]
        return function

    @cached_property
    def _stock_name(self) -> str | None:
        """None for a function of the user's, and for a subclass, which may mask tokens by rules of its own."""
        collator = self._innermost
        module = getattr(collator, "__module__", None) or ""
        if module.startswith("trl."):
            return _TRL
        if module.startswith("transformers.") and getattr(collator, "return_tensors", "pt") == "pt":
            return getattr(collator, "__name__", type(collator).__name__)
        return None

    @property
    def makes_labels(self) -> bool:
        """Whether the collator makes labels of all tokens, padding included, if the rows have none."""
        return any(base.__name__ == _LANGUAGE_MODELLING for base in type(self._innermost).__mro__)

    @contextmanager
    def without_own_seed(self) -> Iterator[int | None]:
        """Gives the `seed=` of a collator of transformers, which meanwhile draws from the global generators.

        Its own generator would start again at each resume, and fails in a process that is no worker of torch's.
        """
        collator: Any = self._innermost
        if not hasattr(collator, "create_rng") or collator.seed is None:
            yield None
            return
        before, collator.seed, collator.generator = (collator.seed, collator.generator), None, None
        try:
            yield before[0]
        finally:
            collator.seed, collator.generator = before

    def __call__(self, rows: list[Row]) -> object:
        is_in_the_way = self.has_source_ids and (self._stock_name or self.for_transformers)
        if not (is_in_the_way and all(isinstance(row, Mapping) and SOURCE_IDS in row for row in rows)):
            return self._batch(rows)
        batch = self._batch([{name: row[name] for name in row if name != SOURCE_IDS} for row in rows])
        if isinstance(batch, MutableMapping):
            batch[SOURCE_IDS] = self._like_tokens(torch.from_numpy(np.stack([row[SOURCE_IDS] for row in rows])), batch)
        return batch

    def _like_tokens(self, source_ids: torch.Tensor, batch: Batch) -> torch.Tensor:
        """A collator may have joined the rows into one, or padded them."""
        shape = getattr(batch.get(TOKENS), "shape", source_ids.shape)
        source_ids = source_ids.reshape(1, -1) if shape[0] == 1 else source_ids
        missing, tokenizer = shape[-1] - source_ids.shape[-1], getattr(self._innermost, "tokenizer", None)
        sides = (missing, 0) if getattr(tokenizer, "padding_side", None) == "left" else (0, missing)
        return torch.nn.functional.pad(source_ids, sides, value=NO_SOURCE) if missing > 0 else source_ids

    @property
    def predicts_next_token(self) -> bool:
        return not getattr(self._innermost, "mlm", False)

    def _batch(self, rows: list[Row]) -> object:
        if not all(isinstance(row, Mapping) and (self.has_own_labels or TOKENS in row) for row in rows):
            return self.function(rows) if self.function else collate_by_default(list(map(widened, rows)))
        if self.function is None:
            batch: Any = collate_by_default(list(map(_with_wide_tokens, rows)))
        elif self._stock_name:
            batch = self._by_stock_collator(self.function, list(map(_with_wide_tokens, rows)))
        else:
            batch = self.function(rows)
            if self.has_own_labels and isinstance(batch, MutableMapping):
                _correct_copied_tokens(batch, rows, self.end_tokens)
        if isinstance(batch, MutableMapping) and POSITION_IDS in batch and self._has_documents(batch):
            self._keep_apart(batch, rows)
        return batch

    def _has_documents(self, batch: Batch) -> bool:
        """Also if the rows were packed elsewhere, or by the collator."""
        if self.keeps_apart or self._stock_name == _FLATTENING:
            return self.model_takes_use_cache
        positions, mask = batch[POSITION_IDS], batch.get(ATTENTION_MASK)
        if not (self.for_transformers and self.model_takes_use_cache and getattr(positions, "ndim", 0) == 2):
            return False
        has_no_padding = not isinstance(mask, torch.Tensor) or bool(mask.all())
        return has_no_padding and bool(((positions[:, 1:] == 0) & (positions[:, :-1] > 0)).any())

    def _by_stock_collator(self, function: CollateFn, rows: list[Row]) -> Batch:
        if self.ignored_marks:
            rows = [{name: row[name] for name in row if name not in self.ignored_marks} for row in rows]
        labels = _labels_of_all(rows) if self.makes_labels or any(LABELS in row for row in rows) else None
        pads_tokens = self._stock_name == _LANGUAGE_MODELLING or (self._stock_name == _PADDING and self.has_own_labels)
        if labels and pads_tokens:  # neither collator can pad labels
            kept = [name for name in LOSS_MASKS if _can_be_stacked(rows, name)]
            rows = [{name: row[name] for name in row if name in kept or name not in MARKS} for row in rows]
            batch: Any = function(rows)
            self._put_labels(batch, labels)
        else:
            if labels and any(row.get(LABELS) is None or not row.keys().isdisjoint(LOSS_MASKS) for row in rows):
                rows = [{**row, LABELS: own.tolist()} for row, own in zip(rows, labels)]
            batch = function(rows)
        if self._stock_name != _TRL:
            self._refuse_dropped_columns(batch, rows)
        return batch  # type: ignore[no-any-return]

    def _put_labels(self, batch: Batch, labels: list[Array]) -> None:
        collator: Any = self._innermost
        padded = torch.full(batch[TOKENS].shape, IGNORED_LABEL, device=batch[TOKENS].device)
        for row, own in zip(padded, labels):
            start = len(row) - len(own) if collator.tokenizer.padding_side == "left" else 0
            row[start : start + len(own)] = torch.tensor(own)
        # The collator also masks every token that equals its padding token, which is often the end token.
        if LABELS not in batch or (self.has_own_labels and not collator.mlm):
            batch[LABELS] = padded
        else:
            batch[LABELS] = batch[LABELS].masked_fill(padded == IGNORED_LABEL, IGNORED_LABEL)

    def _refuse_dropped_columns(self, batch: Batch, rows: list[Row]) -> None:
        """The collators of transformers take the columns of a batch's first row, and ignore all others."""
        wanted = getattr(self.function, "signature_columns", None)
        for name in dict.fromkeys(name for row in rows for name in row if not isinstance(row[name], str | None)):
            if rows[0].get(name) is None and name not in batch and (wanted is None or name in wanted):
                raise CollationError(
                    f"These rows cannot be made into a batch: column {name!r} is missing from the first, so the "
                    "collator would leave it out. Give every source that column, or remove it."
                )

    def _keep_apart(self, batch: Batch, rows: list[Row]) -> None:
        """A model of transformers reads documents from "position_ids" only if it has no mask and no cache."""
        is_from_transformers = self._stock_name or type(batch).__module__.startswith("transformers.")
        if self.function and not (is_from_transformers or self.for_transformers):
            return
        documents = sum(int((as_array(row[POSITION_IDS]) == 0).sum()) for row in rows if POSITION_IDS in row)
        if self._stock_name and (batch[POSITION_IDS] == 0).sum() < documents:
            raise ResumableError(
                f"{self._stock_name} numbers the positions anew, so the documents of a packed row would see each "
                "other. Use functools.partial(rs.collate_packed, flatten=True) in its place."
            )
        if getattr(batch.get(ATTENTION_MASK), "ndim", 0) == 2:
            batch[POSITION_IDS] = _padded_like(batch.pop(ATTENTION_MASK), batch[POSITION_IDS])
        # In a loop of one's own, each value of a batch must have a `to` method.
        batch.setdefault("use_cache", False if self.for_transformers else torch.tensor(False))


def _padded_like(mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """With `pad_to_multiple_of` a collator pads all but the positions. The padding becomes a document of its own."""
    missing = mask.shape[-1] - positions.shape[-1]
    if missing <= 0:
        return positions
    padding = torch.arange(missing, device=positions.device).expand(len(positions), -1)
    return torch.cat([positions, padding] if mask[0, 0] else [padding, positions], dim=1)


def _with_wide_tokens(row: Row) -> Row:
    narrow = {name: wide for name in (TOKENS, LABELS) if (wide := widened(row.get(name))) is not row.get(name)}
    return {**row, **narrow} if narrow else row


def _can_be_stacked(rows: Sequence[Row], name: str) -> bool:
    return all(row.get(name) is not None for row in rows) and len({len(row[TOKENS]) for row in rows}) == 1


def _labels_of_all(rows: Sequence[Row]) -> list[Array] | None:
    """None if no row has a mark, or if labels are something else here: classes, or the targets of a translation."""
    if not any(row.get(name) is not None for row in rows for name in MARKS):
        return None
    found = []
    for row in rows:
        tokens = as_array(row.get(TOKENS))
        has_labels = row.get(LABELS) is not None
        if tokens.ndim != 1 or (has_labels and mark_in(row, LABELS, len(tokens), strict=False) is None):
            return None
        labels = labels_of(row, tokens.astype(np.int64, copy=False), strict=False)
        if not has_labels and (is_real := mark_in(row, ATTENTION_MASK, len(tokens), strict=False)) is not None:
            labels = np.where(is_real != 0, labels, IGNORED_LABEL)
        found.append(labels)
    return found


def _correct_copied_tokens(batch: Batch, rows: Sequence[Row], end_tokens: frozenset[int]) -> None:
    """If a function has made labels by copying the tokens, mask what the rows mask. Other labels are its own affair."""
    tokens, made = batch.get(TOKENS), batch.get(LABELS)
    if not (isinstance(tokens, torch.Tensor) and isinstance(made, torch.Tensor) and tokens.shape == made.shape):
        return
    labels = _labels_of_all(rows)
    if labels is None or [each.shape for each in labels] != [each.shape for each in tokens]:
        return
    has_same_tokens = np.array_equal(tokens.cpu(), [as_array(row[TOKENS]) for row in rows])
    if has_same_tokens and ((made == tokens) | (made == IGNORED_LABEL)).all():
        is_masked = torch.from_numpy(np.stack(labels) == IGNORED_LABEL).to(made.device)
        follows_a_loss = (made != IGNORED_LABEL).roll(1, dims=-1)
        for end in end_tokens:
            if not (made == end).any():  # taken for padding, so the model would never learn to stop
                made = made.masked_fill((tokens == end) & follows_a_loss, end)
        batch[LABELS] = made.masked_fill(is_masked, IGNORED_LABEL)
