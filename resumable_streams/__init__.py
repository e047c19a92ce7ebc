"""Exact, immediate resume for Hugging Face `datasets` streams."""

from .batch_size import accumulation_steps
from .errors import BadDataError, DataChangedError, ResumableError, ResumableWarning, StateMismatchError, StorageError
from .loader.distributed_checkpoint import CheckpointEntry
from .loader.loader import ResumableLoader
from .progress import Progress, with_progress
from .state import merge_states
from .storage.settings import Limits, Retry
from .stream import ResumableStream, resumable

__all__ = [
    "BadDataError",
    "CheckpointEntry",
    "DataChangedError",
    "Limits",
    "Progress",
    "ResumableError",
    "ResumableLoader",
    "ResumableStream",
    "ResumableWarning",
    "Retry",
    "StateMismatchError",
    "StorageError",
    "accumulation_steps",
    "merge_states",
    "resumable",
    "with_progress",
]
