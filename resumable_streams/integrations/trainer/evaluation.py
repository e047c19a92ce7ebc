"""Trainer's `evaluate` and `predict` on a wrapped stream."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from ...core.plan import Plan
from ...errors import ResumableError
from ...loader.model_inputs import ModelInputs
from ...stages.pack.base import with_labels
from ...stream import ResumableStream
from ...stream.hosts import ENDLESS_EVALUATION
from ..evaluation import for_evaluation
from .collation import StreamCollation


class StreamEvaluation(StreamCollation):
    @property
    def _training_plan(self) -> Plan | None:
        """With the defaults that the run began with."""
        raise NotImplementedError

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        """Every rank reads all rows and keeps its part. Accelerate's other way needs batches of one shape."""
        if is_training:
            return super()._get_dataloader(dataset, *args, is_training=True, **kwargs)
        if not isinstance(dataset, ResumableStream):  # such as a list of a stream's rows
            inputs = self._for_the_model(ModelInputs(self.data_collator, has_own_labels=False, keeps_apart=False))
            with _set(self, "data_collator", inputs):
                return super()._get_dataloader(dataset, *args, **kwargs)
        self._check_hold_out(dataset)
        collator = self._collator_for(dataset, self._get_collator_with_removed_columns(self.data_collator))
        stream = for_evaluation(dataset, (0, 1), self._training_plan)
        if collator.makes_labels:
            stream.run.plan = replace(stream.run.plan, root=with_labels(stream.run.plan.root))
        with ExitStack() as stack:
            stack.enter_context(_set(self.accelerator.dataloader_config, "dispatch_batches", False))
            stack.enter_context(_set(self.args, "dataloader_num_workers", min(1, self.args.dataloader_num_workers)))
            stack.enter_context(_set(self.args, "remove_unused_columns", False))  # `collator` does that
            stack.enter_context(_set(self, "data_collator", collator))
            return super()._get_dataloader(stream, *args, **kwargs)

    def _check_hold_outs(self) -> None:
        """Before the first step, and not at the first evaluation."""
        given = self.eval_dataset
        for dataset in given.values() if isinstance(given, dict) else [given]:
            if isinstance(dataset, ResumableStream) and self.args.eval_strategy != "no":
                self._check_hold_out(dataset)

    def _check_hold_out(self, stream: ResumableStream) -> None:
        if stream.run.plan.root.known_size.is_endless:
            raise ResumableError(ENDLESS_EVALUATION)
        collator = self._collator_for(stream, self._get_collator_with_removed_columns(self.data_collator))
        self._check_documents_stay_apart(stream, collator, began=(self._training_plan or stream.run.plan).began)


@contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
