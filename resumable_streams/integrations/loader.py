"""`rs.ResumableLoader`: the loader, with what it does when Accelerate or Lightning is given it."""

import sys
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any

from ..errors import ResumableError
from ..loader import loader as plain
from ..state.checkpoint import Folder
from ..stream.hosts import ENDLESS_EVALUATION, has_no_limit, is_lightning, lightning_loop, module_of, refusing
from .accelerate import REGISTER, AccelerateFeed
from .lightning import DATA_MODULE, LightningFeed, every_row, unwrapped
from .resuming import Resuming


class ResumableLoader(plain.ResumableLoader):
    __doc__ = plain.ResumableLoader.__doc__

    under_accelerate: AccelerateFeed | None = None
    under_lightning: LightningFeed | None = None

    def _loop_that_calls(self, caller: FrameType) -> tuple[str, Any]:
        """Code of the user's between Lightning and the loader looks after the state itself."""
        return lightning_loop() if is_lightning(caller) else ("", None)

    @property
    def _lightning_feed(self) -> LightningFeed:
        if self.under_lightning is None:
            self.under_lightning = LightningFeed(self, Resuming(DATA_MODULE, is_chosen=False))
        return self.under_lightning

    def __iter__(self) -> Iterator[Any]:
        """Goes on where the last iteration stopped. After the end, it starts a new pass."""
        (kind, loop), feed = self._loop_that_calls(sys._getframe(1)), self.under_lightning
        if kind == "fit_loop":
            return self._lightning_feed.batches(loop, super().__iter__())
        if kind and feed:
            raise ResumableError(
                "This loader holds the position of the training, which an evaluation would move. Give the evaluation "
                "a loader of its own: rs.ResumableLoader(stream, batch_size=...)."
            )
        if kind == "evaluation_loop" and has_no_limit(loop) and self.dataset.run.plan.root.is_endless:
            return refusing(ENDLESS_EVALUATION)
        if kind:
            return every_row(self, super().__iter__, goes_on=kind == "prediction_loop" and self.loads > 0)
        if feed and not feed.is_training:
            feed.put_back()
        return self.under_accelerate.batches(super().__iter__()) if self.under_accelerate else super().__iter__()

    def state_dict(self) -> dict[str, Any]:
        """This rank's lanes, after the last batch that was yielded. It loads on the same rank of the same world."""
        kind, loop = self._loop_that_calls(sys._getframe(1))
        return dict(self._lightning_feed.state(loop)) if kind == "fit_loop" else super().state_dict()

    def load_state_dict(
        self,
        state: object,
        allow: Collection[str] = (),
        manifest: Mapping[str, str] | None = None,
        *,
        windows: Folder | None = None,
    ) -> None:
        """Takes this rank's state, the whole job's, a list of every rank's, or those of a StatefulDataLoader.

        Args:
            windows: The folder that `gather_state` was given.
        """
        kind, loop = self._loop_that_calls(sys._getframe(1))
        if kind == "fit_loop":
            return self._lightning_feed.load(loop, state)
        if self.under_lightning:
            self.under_lightning.refuse_late_load()
        saved = unwrapped(state)
        super().load_state_dict(saved["data_state"], allow, manifest or saved["manifest"], windows=windows)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Accelerate asks only `isinstance` of an object that is not torch's loader, and `isinstance` reads this."""
        caller = sys._getframe(1)
        function = f"{module_of(caller)}.{caller.f_code.co_name}"
        if function == "accelerate.accelerator.prepare":
            accelerator = caller.f_locals["self"]
            if not (self.under_accelerate and self.under_accelerate.accelerator is accelerator):
                self.under_accelerate = AccelerateFeed(self, accelerator, Resuming(REGISTER, is_chosen=False))
        if function == "accelerate.data_loader.skip_first_batches":
            raise ResumableError(
                "skip_first_batches would read the stream in another order and lose its position. Remove the call: "
                "accelerator.load_state puts a prepared ResumableLoader at the next batch."
            )
        return type(self)
