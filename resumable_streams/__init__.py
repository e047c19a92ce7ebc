"""Exact, immediate resume for Hugging Face `datasets` streams."""

from .errors import (
    BadDataError,
    DataChangedError,
    LimitError,
    ResumableError,
    ResumableWarning,
    StateMismatchError,
    StorageError,
)
from .integrations.distributed_checkpoint import CheckpointEntry
from .integrations.loader import ResumableLoader
from .loader.batch_size import accumulation_steps
from .loader.profile import Profile, StageTime
from .loader.varlen import collate_packed
from .reports.estimate import Estimate
from .reports.fetch.documents import Document
from .reports.losses import SourceLoss, loss_by_source
from .reports.preview.findings import SourcePreview
from .reports.preview.preview import Preview
from .reports.progress import PackProgress, Progress, SourceProgress, with_progress
from .stages.mix.schedule import Schedule
from .state.merging import merge_states
from .storage.cache import Cache
from .storage.settings import Limits, Retry
from .stream import ResumableStream, mix, resumable

__all__ = [
    "BadDataError",
    "Cache",
    "CheckpointEntry",
    "DataChangedError",
    "Document",
    "Estimate",
    "LimitError",
    "Limits",
    "PackProgress",
    "Preview",
    "Profile",
    "Progress",
    "ResumableError",
    "ResumableLoader",
    "ResumableStream",
    "ResumableWarning",
    "Retry",
    "Schedule",
    "SourceLoss",
    "SourcePreview",
    "SourceProgress",
    "StageTime",
    "StateMismatchError",
    "StorageError",
    "accumulation_steps",
    "collate_packed",
    "loss_by_source",
    "merge_states",
    "mix",
    "resumable",
    "with_progress",
]
