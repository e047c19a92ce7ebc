"""A Lightning data module over streams. Needs the `lightning` extra."""

from collections.abc import Collection
from typing import Any

try:
    from lightning import LightningDataModule
except ImportError as error:
    raise ImportError('ResumableDataModule needs Lightning: pip install "resumable-streams[lightning]"') from error

from .integrations.evaluation import for_evaluation
from .integrations.lightning.feed import DATA_MODULE, LightningFeed
from .integrations.loader import ResumableLoader
from .integrations.resuming import OnMissingState, Resuming
from .state.checkpoint import Folder
from .state.defaults import Beginning
from .stream import ResumableStream, resumable

__all__ = ["ResumableDataModule"]


class ResumableDataModule(LightningDataModule):  # type: ignore[misc]
    """`trainer.fit(model, datamodule=ResumableDataModule(stream, 8), ckpt_path=...)` goes on at the next row.

    Args:
        train, val, test, predict: Each a wrapped stream, or anything that `rs.resumable` takes.
        eval_batch_size: By default `batch_size`.
        allow: As in `load_state_dict`.
        change_global_batch: Take the present global batch instead of the checkpoint's.
        on_missing_state: "restart" begins the data afresh from a checkpoint that has no data state.
        windows: As in `ResumableLoader.gather_state`.
        loader_options: For each `ResumableLoader`, such as `num_workers` and `collate_fn`.
    """

    def __init__(
        self,
        train: Any = None,
        batch_size: int = 1,
        *,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        eval_batch_size: int | None = None,
        allow: Collection[str] = (),
        change_global_batch: bool = False,
        on_missing_state: OnMissingState = "error",
        windows: Folder | None = None,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        self.loader: ResumableLoader | None = None
        """The training's, for `progress()` and `profile()`."""
        resuming = Resuming(DATA_MODULE, allow, change_global_batch, on_missing_state)
        if train is not None:
            self.loader = ResumableLoader(train, batch_size, **loader_options)
            self.loader.under_lightning = LightningFeed(self.loader, resuming, windows)
        self._eval_batch_size = eval_batch_size or (self.loader.batch_size if self.loader else batch_size)
        self._eval_options = {**loader_options, "drop_last": False, "even_batches": False}
        self._streams = {
            name: data if isinstance(data, ResumableStream) else resumable(data)
            for name, data in {"val": val, "test": test, "predict": predict}.items()
            if data is not None
        }
        self._others: dict[str, tuple[Beginning | None, ResumableLoader]] = {}

    def train_dataloader(self) -> ResumableLoader:
        if self.loader is None:
            raise ValueError("This ResumableDataModule has no data to train on. Pass train=.")
        return self.loader

    def val_dataloader(self) -> ResumableLoader | list[ResumableLoader]:
        # Lightning asks in `fit`, and takes an empty list for no validation.
        return self._loader_for("val") if "val" in self._streams else []

    def test_dataloader(self) -> ResumableLoader:
        return self._loader_for("test")

    def predict_dataloader(self) -> ResumableLoader:
        return self._loader_for("predict")

    def _loader_for(self, name: str) -> ResumableLoader:
        """Made when Lightning asks, which is after it has loaded the checkpoint whose defaults a hold-out follows."""
        if name not in self._streams:
            raise ValueError(f"This ResumableDataModule has no data to {name} on. Pass {name}=.")
        training = self.loader.dataset.run.present_plan if self.loader else None
        beginning = Beginning.of(training) if training else None
        if name not in self._others or self._others[name][0] != beginning:
            stream = for_evaluation(self._streams[name], self._streams[name].place, training)
            self._others[name] = beginning, ResumableLoader(stream, self._eval_batch_size, **self._eval_options)
        return self._others[name][1]

    def teardown(self, stage: str) -> None:
        if self.loader:
            self.loader.close()
        for _, loader in self._others.values():
            loader.close()
