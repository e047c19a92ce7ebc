"""Trainer's `evaluate` and `predict` on a wrapped stream."""

from typing import TYPE_CHECKING, Any

from ...stream import ResumableStream
from ..evaluation import for_evaluation

if TYPE_CHECKING:
    _Trainer: Any
else:
    _Trainer = object


class StreamEvaluation(_Trainer):  # type: ignore[misc]
    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        """Every rank reads all rows and keeps its part. Accelerate's other way needs batches of one shape."""
        if is_training or not isinstance(dataset, ResumableStream):
            return super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        config, own = self.accelerator.dataloader_config, self.args
        before = config.dispatch_batches, own.dataloader_num_workers
        config.dispatch_batches, own.dataloader_num_workers = False, min(1, own.dataloader_num_workers)
        try:
            return super()._get_dataloader(for_evaluation(dataset, (0, 1)), *args, **kwargs)
        finally:
            config.dispatch_batches, own.dataloader_num_workers = before
