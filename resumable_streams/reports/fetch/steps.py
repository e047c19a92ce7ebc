"""Going from a snapshot of the whole job to a later optimizer step, in one process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...core.ramp import Ramp
from ...errors import ResumableError
from ...stages.mix.schedule import Weights
from ...state.skipping import skip_rows
from ...state.snapshot import Snapshot
from ...state.steering import with_weights

_LATER = "Pass a checkpoint from the step's own epoch."


class TrainerSteps(NamedTuple):
    """What is known of a run of `ResumableTrainer`. It goes on into the next epoch by itself."""

    micro_step: int | None
    """The rows of one forward call on all ranks."""
    skip_steps: frozenset[int]
    steps_skipped: int
    takes_short_steps: bool
    """Whether an epoch's last batches are known to make a step, even if they are too few for the accumulation."""


@dataclass(frozen=True)
class Stepping:
    """How a run went on from a snapshot."""

    start: Snapshot
    step: int
    """The last one before `start`."""
    global_batch: Ramp
    """The rows of each step, on all ranks together."""
    drop_last: bool | None
    trainer: TrainerSteps | None = None

    def stretches(self, steps: range, calls: Mapping[int, Weights]) -> Iterator[tuple[Snapshot, Snapshot]]:
        """The snapshots before and after each part of `steps` in which the run simply read on."""
        stepping, first = self, steps.start
        for step in sorted(each for each in calls if self.step <= each < steps[-1]):
            if step >= first:
                yield from stepping._parts(first, step)
                first = step + 1
            stepping = stepping._after(step)
            if calls[step] != (stepping.start.plan.weights or {}):
                stepping = replace(stepping, start=with_weights(stepping.start, calls[step]))
        yield from stepping._parts(first, steps[-1])

    def _parts(self, first: int, last: int) -> Iterator[tuple[Snapshot, Snapshot]]:
        before, after = self.around(first)
        after = self.around(last)[1] if last > first else after
        if before.epoch == after.epoch and self._with_skipped(last) - self._with_skipped(first) == last - first:
            yield before, after
        else:
            yield from self._parts(first, middle := (first + last) // 2)
            yield from self._parts(middle + 1, last)

    def _after(self, step: int) -> "Stepping":
        if step == self.step:
            return self
        trainer, skipped = self.trainer, self._with_skipped(step) - step
        trainer = trainer and trainer._replace(steps_skipped=trainer.steps_skipped + skipped)
        return replace(self, start=self.around(step)[1], step=step, trainer=trainer)

    def around(self, step: int) -> tuple[Snapshot, Snapshot]:
        """The snapshots before and after `step`."""
        if step <= self.step:
            raise ResumableError(
                f"Step {step:,} does not come after step {self.step:,}, at which the reading begins. Pass an earlier "
                "checkpoint, or for the run's first steps checkpoint=None with global_batch=."
            )
        snapshot, ahead = self.start, self._with_skipped(step) - self.step
        while True:
            before = advanced(snapshot, self.rows_in(ahead - 1, snapshot.rows))
            wanted = self.rows_in(ahead, snapshot.rows)
            after = advanced(before, wanted - (before.rows - snapshot.rows))
            if (left := after.rows - snapshot.rows) == wanted:
                return before, after
            if self.trainer is None:
                return self._short_last_step(step, before, after)
            trained, size = self._trained_of(self.trainer, left, step), self.global_batch.size_at(0)
            if -trained % size >= (self.trainer.micro_step or 1) and not self.trainer.takes_short_steps:
                raise ResumableError(
                    f"The epoch ends before step {step:,} is full. Before transformers 5.27.1, Trainer adds an epoch's "
                    f"last batches to the next one's first step, so the steps after that cannot be counted. {_LATER}"
                )
            if trained > (ahead - 1) * size:  # it is the epoch's last step, and is short
                return before, advanced(before, trained - (ahead - 1) * size)
            if not (trained or snapshot.rows):
                raise ResumableError(f"Epoch {snapshot.epoch} has no step, so the run never came to step {step:,}.")
            ahead -= -(-trained // size)
            snapshot = Snapshot.start(snapshot.plan, snapshot.world_size, snapshot.epoch + 1, snapshot.lanes)

    def _with_skipped(self, step: int) -> int:
        """`step`, plus the steps whose data is passed over between the snapshot and it."""
        if self.trainer:
            for skipped in sorted(each - self.trainer.steps_skipped for each in self.trainer.skip_steps):
                step += self.step < skipped <= step
        return step

    def rows_in(self, steps: int, first_row: int) -> int:
        return self.global_batch.in_epoch(self.start.epoch).rows_in(steps, first_row, world_size=1)

    def _short_last_step(self, step: int, before: Snapshot, after: Snapshot) -> tuple[Snapshot, Snapshot]:
        """The user's own loop decides what becomes of an epoch's last rows, and whether another epoch follows."""
        rows = after.rows - before.rows
        if rows and self.drop_last is False:
            return before, after
        if rows and self.drop_last is None:
            raise ResumableError(
                f"The epoch has only {rows:,} rows left for step {step:,}, and a checkpoint does not tell whether they "
                "were trained on. Pass drop_last=False to get them."
            )
        raise ResumableError(
            f"The epoch ends before step {step:,}. {_LATER} Or call stream.set_epoch, and pass checkpoint=None with "
            "the last step of the epoch before as saved_step=."
        )

    def _trained_of(self, trainer: TrainerSteps, left: int, step: int) -> int:
        """How many of the `left` rows at the end of an epoch the run has trained on."""
        problem = f"The epoch ends before step {step:,} is full, {left:,} rows on."
        if trainer.micro_step is None or self._with_skipped(step) > step:
            cause = "the checkpoint does not tell the batch size" if trainer.micro_step is None else "steps are skipped"
            raise ResumableError(f"{problem} As {cause}, the steps after that cannot be counted. {_LATER}")
        rest = left % trainer.micro_step
        if rest and (self.start.world_size == 1 or self.start.plan.began >= 3):
            if self.drop_last is None:
                raise ResumableError(
                    f"{problem} A checkpoint does not tell whether the last {rest} were trained on. Pass the run's "
                    "dataloader_drop_last, which is False by default, as drop_last=."
                )
            return left - rest * self.drop_last
        return left - rest


def advanced(snapshot: Snapshot, count: int) -> Snapshot:
    """`count` rows on. It is `finished` if there were fewer."""
    if snapshot.finished:
        return snapshot
    after, moved = skip_rows(snapshot, count)
    return replace(after, rows=snapshot.rows + moved, finished=moved < count)
