"""A ResumableLoader as Trainer wants a loader."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import ResumableError, logger
from ...loader.loader import ResumableLoader


class Feed:
    """Keeps its own epoch, because Trainer's is 0 after any resume of data without a length.

    It has no `set_epoch` for that reason, and it must never go through `accelerator.prepare`, which shards again.
    """

    def __init__(self, loader: ResumableLoader, rows_per_step: int) -> None:
        self.loader, self.dataset, self.batch_size = loader, loader.dataset, loader.batch_size
        self.rows_per_step, self.source_names = rows_per_step, loader.dataset.source_names
        self.exhausted, self.batches_given = False, 0
        self._passes = 0

    @property
    def epoch(self) -> int:
        return self.dataset.run.epoch.get()

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        """For callbacks, which get this object as `train_dataloader`."""
        self.loader.set_weights(weights)

    @property
    def weights(self) -> dict[str, float] | None:
        return self.loader.weights

    def leave_a_finished_epoch(self) -> None:
        if self.loader.snapshot().finished:
            self.next_epoch()

    def next_epoch(self) -> None:
        self.loader.finish_epoch()
        self.loader.set_epoch(self.epoch + 1)

    def epochs_done(self) -> float:
        return self.epoch + self.loader.progress().share

    def __iter__(self) -> Iterator[Any]:
        if self._passes:
            self.next_epoch()
        self._passes, self.exhausted = self._passes + 1, False
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        column, empty = self.dataset.run.plan.origin_column, True
        for batch in self.loader:
            if column:  # the model's forward would refuse it
                logger.debug("Origins: %s", batch.pop(column))
            empty, self.batches_given = False, self.batches_given + 1
            yield batch
        if empty and not self.loader.snapshot().rows:
            raise ResumableError(
                "The training data gives no batch, so nothing would be trained. Check its filters, and under TRL "
                "that max_length leaves room for an answer."
            )
        if empty:  # saved on the epoch's last batch; Trainer would stop at an empty pass
            self.next_epoch()
            yield from self._batches()
        self.exhausted = True


class SizedFeed(Feed):
    """For map-style data, whose length lets Trainer count in epochs."""

    def __init__(self, loader: ResumableLoader, rows_per_step: int, rows: int) -> None:
        super().__init__(loader, rows_per_step)
        self.dataset_rows = rows

    def __len__(self) -> int:
        whole, rest = divmod(self.dataset_rows, self.rows_per_step)
        return whole + bool(rest and self.loader.last_rows != "drop")

    def epochs_done(self) -> float:
        last_row = min(self.dataset_rows, len(self) * self.rows_per_step)
        return self.epoch + min(1.0, self.loader.snapshot().rows / max(1, last_row))

    def leave_a_finished_epoch(self) -> None:
        if self.epochs_done() == self.epoch + 1:
            self.next_epoch()
