"""`transformers.Trainer` with the data state in its checkpoints. Needs the `trainer` extra."""

try:
    from transformers import Trainer
except ImportError as error:
    raise ImportError('ResumableTrainer needs transformers: pip install "resumable-streams[trainer]"') from error

from .integrations.trainer.mixin import ResumableTrainerMixin

__all__ = ["ResumableTrainer", "ResumableTrainerMixin"]


class ResumableTrainer(ResumableTrainerMixin, Trainer):  # type: ignore[misc]
    """`Trainer`, whose `resume_from_checkpoint` goes on at the next row, at once, on any number of GPUs."""
