"""`rs.ResumableLoader`: the loader, with what it does when Accelerate or Lightning is given it."""

import sys
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any, NoReturn

from resumable_streams_lightning import DataStateCallback, Fit, Taken, is_moved, running

from ..errors import ResumableError, logger
from ..loader import loader as plain
from ..state.checkpoint import Folder
from ..stream.hosts import lightning_loop, module_of
from .accelerate import WRITE_REGISTER, AccelerateFeed
from .lightning.feed import DATA_MODULE, LightningFeed, unknown_position, unwrapped
from .lightning.loops import MISSING_CALLBACK, every_row, is_read_by, members_of
from .resuming import Resuming


class ResumableLoader(plain.ResumableLoader):
    __doc__ = plain.ResumableLoader.__doc__

    under_accelerate: AccelerateFeed | None = None
    under_lightning: LightningFeed | None = None

    def __iter__(self) -> Iterator[Any]:
        """Goes on where the last iteration stopped. After the end, it starts the next epoch."""
        # What the loader is read for shows only at the first batch: Lightning calls `iter` to check it, and so does a
        # generator expression as it is made. So `_batches` is called then, and again if an interrupt cut it short.
        # No Python code runs between counting a batch and handing it out, where an interrupt could lose it.
        return map(next, iter(cache(self._batches), None))

    def _batches(self) -> Iterator[Any]:
        if running:
            return self._in_lightning(running[-1])
        if lightning_loop()[0]:
            raise ResumableError(MISSING_CALLBACK)
        return self._outside_lightning()

    def _in_lightning(self, callback: DataStateCallback) -> Iterator[Any]:
        trainer, fit, feed = callback.trainer, callback.fit, self.under_lightning
        if not is_read_by(trainer, self):
            return self._outside_lightning()
        if fit and trainer.training:
            _join_own_loaders(fit)
            if self._lightning_feed not in fit.feeds:
                if fit.has_begun:
                    raise unknown_position()
                self._lightning_feed.join(fit, is_wrapped=True)
            return self._lightning_feed.batches(super().__iter__())
        if feed:
            raise ResumableError(
                "This loader holds the position of the training, which an evaluation would move. Give the evaluation "
                "a loader of its own: rs.ResumableLoader(stream, batch_size=...)."
            )
        return every_row(trainer, self, super().__iter__())

    def _outside_lightning(self) -> Iterator[Any]:
        if self.under_lightning and not self.under_lightning.is_training:
            self.under_lightning.put_back()
        if self.under_accelerate:
            return self.under_accelerate.batches(super().__iter__())
        accelerate = sys.modules.get("accelerate.state")
        if accelerate and accelerate.is_initialized() and self.even_batches and not (self._has_started or self.loads):
            logger.warning(
                "save_state does not keep this loader's position, nor load_state restore it. If they should, %s",
                WRITE_REGISTER,
            )
        return super().__iter__()

    @property
    def _lightning_feed(self) -> LightningFeed:
        if self.under_lightning is None:
            self.under_lightning = LightningFeed(self, Resuming(DATA_MODULE))
        return self.under_lightning

    def load_state_dict(
        self,
        state: object,
        allow: Collection[str] = (),
        manifest: Mapping[str, str] | None = None,
        *,
        windows: Folder | None = None,
    ) -> None:
        """Takes this rank's state, the whole job's, a list of every rank's, or those of a StatefulDataLoader.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> state = loader.state_dict()
        >>> next(iter(loader))
        [0, 1]
        >>> loader.load_state_dict(state)
        >>> next(iter(loader))
        [0, 1]

        Args:
            windows: The folder that `gather_state` was given.
        """
        if isinstance(state, Taken) and running and running[-1].fit:
            return _join_own_loaders(running[-1].fit)
        if is_moved(state):
            raise ResumableError(MISSING_CALLBACK)
        if self.under_lightning:
            self.under_lightning.refuse_late_load()
        saved = unwrapped(state)
        super().load_state_dict(saved["data_state"], allow, manifest or saved["manifest"], windows=windows)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Always the true class. It is where a loader that is not registered can refuse `accelerator.prepare`, which
        asks nothing but `isinstance` of it. A subclass of torch's DataLoader would break Lightning's `predict`."""
        caller = module_of(sys._getframe(1))
        if caller == "accelerate.data_loader":
            _refuse_rebuilding()
        if caller == "accelerate.accelerator" and not self.under_accelerate:
            raise ResumableError(f"accelerator.prepare cannot save this loader's position. Before it, {WRITE_REGISTER}")
        return type(self)


def _refuse_rebuilding() -> NoReturn:
    raise ResumableError(
        "skip_first_batches would read the stream in another order and lose its position. Remove the call: "
        f"accelerator.load_state puts a registered loader at the next batch. To register it, {WRITE_REGISTER}"
    )


def _join_own_loaders(fit: Fit) -> None:
    """Those that Lightning holds itself join in its order, which is that of their states. Wrapped ones come after."""
    data = fit.trainer.train_dataloader
    if data is not fit.data:
        fit.data, fit.replaced, fit.feeds, fit.has_begun = data, fit.feeds, [], False
        for loader in members_of(data):
            if isinstance(loader, ResumableLoader):
                loader._lightning_feed.join(fit, is_wrapped=False)
