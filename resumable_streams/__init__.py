"""Exact, immediate resume for Hugging Face `datasets` streams."""

from .errors import BadDataError, DataChangedError, ResumableError, ResumableWarning, StateMismatchError, StorageError
from .integrations.distributed_checkpoint import CheckpointEntry
from .loader.batch_size import accumulation_steps
from .loader.loader import ResumableLoader
from .state.merging import merge_states
from .state.progress import Progress, with_progress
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
