"""Every refusal and warning of the package."""

import logging
import warnings

logger = logging.getLogger("resumable_streams")


class ResumableError(Exception):
    """Something cannot be done right. The message says what, where, and the remedy."""


class StateMismatchError(ResumableError):
    """A state is malformed, or was saved for another pipeline or layout."""


class DataChangedError(StateMismatchError):
    """The files are not the ones that the state or the running stream was made for."""


class BadDataError(ResumableError):
    """A record or a file is damaged. `file` and `offset` say where."""

    file: str | None = None
    offset: int | None = None


class LimitError(BadDataError):
    """A record is past `Limits`. It is never skipped: it may be good data that needs a higher limit."""


class StorageError(ResumableError):
    """A file or a listing cannot be had: it is missing or forbidden, or the retries ran out."""


class ResumableWarning(UserWarning):
    """The stream works, but is slower than it could be or differs from what you may expect."""


def bad_data(file: str, offset: int, problem: str, kind: type[BadDataError] = BadDataError) -> BadDataError:
    # The place is not a constructor argument because torch rebuilds a worker's error from its message alone.
    error = kind(f"{file}, byte {offset:,}: {problem}")
    error.file, error.offset = file, offset
    return error


def warn(message: str) -> None:
    warnings.warn(message, ResumableWarning, stacklevel=2)
