"""TRL's `SFTTrainer` with the data state in its checkpoints. Needs the `trl` extra."""

try:
    from trl import SFTTrainer
except ImportError as error:
    raise ImportError('ResumableSFTTrainer needs TRL: pip install "resumable-streams[trl]"') from error

from .integrations.trainer.mixin import ResumableTrainerMixin

__all__ = ["ResumableSFTTrainer"]


class ResumableSFTTrainer(ResumableTrainerMixin, SFTTrainer):  # type: ignore[misc]
    """`SFTTrainer`, with the options of `ResumableTrainerMixin`. Its datasets may be wrapped streams."""
