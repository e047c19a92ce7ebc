"""Logging the loss by source under Trainer, and keeping "source_ids" from the model."""

from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch

from ...errors import ResumableError, warn
from ...loader.model_inputs import ModelInputs
from ...reports.losses import by_name, loss_sums
from ...stages.marks import LABELS
from ...stages.pack.base import gives_source_ids
from ...stages.pack.rows import SOURCE_IDS
from .feed import Feed

if TYPE_CHECKING:
    _Trainer: Any
else:
    _Trainer = object


class SourceLosses(_Trainer):  # type: ignore[misc]
    _feed: Feed | None
    _loss_sums: torch.Tensor | None = None
    """Since the last log, as in `loss_sums`."""
    _removes_source_ids = _has_warned_of_losses = False

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        collator = self._feed and self._feed.loader.collate_fn
        if not (isinstance(collator, ModelInputs) and collator.has_source_ids and SOURCE_IDS in inputs):
            return super().training_step(model, inputs, *args, **kwargs)
        source_ids, labels = inputs.pop(SOURCE_IDS), inputs.get(LABELS)

        def note(module: object, arguments: object, outputs: object) -> None:
            hook.remove()  # a step may call the model again
            if labels is not None:
                self._add_losses(outputs, labels, source_ids, shifts=collator.predicts_next_token)

        hook = model.register_forward_hook(note)
        try:
            return super().training_step(model, inputs, *args, **kwargs)
        finally:
            hook.remove()

    def _add_losses(self, outputs: object, labels: torch.Tensor, source_ids: torch.Tensor, *, shifts: bool) -> None:
        assert self._feed is not None
        try:
            sums = loss_sums(outputs, labels, source_ids, len(self._feed.source_names), shifts=shifts)
        except ResumableError as error:
            if not self._has_warned_of_losses:
                warn(f"No loss by source is logged. {error}")
            self._has_warned_of_losses = True
            return
        self._loss_sums = sums if self._loss_sums is None else self._loss_sums + sums

    def _losses_by_source(self) -> dict[str, float]:
        """Over all ranks, so each must call it."""
        sums, self._loss_sums = self._loss_sums, None
        if sums is None or self._feed is None:
            return {}
        sums = self.accelerator.reduce(sums, "sum") / self.get_tp_size()
        found = by_name(sums, self._feed.source_names)
        logs = {f"loss/{name}": each.loss for name, each in found.items()}
        return logs | {f"loss_tokens/{name}": each.tokens for name, each in found.items()}

    def _prepare_inputs(self, inputs: Mapping[str, object]) -> Any:
        """An evaluation comes through here too."""
        if self._removes_source_ids and isinstance(inputs, MutableMapping):
            inputs.pop(SOURCE_IDS, None)
        return super()._prepare_inputs(inputs)

    def _collator_for(self, stream: Any, collator: Any) -> Any:
        self._removes_source_ids |= gives_source_ids(stream.run.plan.root)
        return super()._collator_for(stream, collator)
