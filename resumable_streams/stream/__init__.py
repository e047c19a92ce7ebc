"""The stream that users hold: a torch IterableDataset with a state."""

from .base import warn_of_idle
from .mixing import mix
from .stream import ResumableStream
from .wrapping import resumable

__all__ = ["ResumableStream", "mix", "resumable", "warn_of_idle"]
