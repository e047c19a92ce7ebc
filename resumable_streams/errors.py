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
    """A value, a record or a file is damaged. `file`, `offset` and, for one value, `column` say where."""

    file: str | None = None
    offset: int | None = None
    column: str | None = None


class LimitError(BadDataError):
    """A record is past `Limits`. It is never skipped: it may be good data that needs a higher limit."""


class WrongOptionError(BadDataError):
    """The file is sound, and `load_dataset` needs another option for it. It is never skipped."""


class StorageError(ResumableError):
    """A file or a listing cannot be had: it is missing or forbidden, or the retries ran out."""


class ResumableWarning(UserWarning):
    """The stream works, but is slower than it could be or differs from what you may expect."""


def bad_data(
    file: str,
    offset: int,
    problem: str,
    kind: type[BadDataError] = BadDataError,
    *,
    column: str | None = None,
    place: str | None = None,
) -> BadDataError:
    """`place` puts `offset` into words where it does not count bytes, as in "row 7"."""
    where = [file, place or f"byte {offset:,}"]
    if column is not None:
        where.append(f"column {column!r}")
    # The place is not a constructor argument because torch rebuilds a worker's error from its message alone.
    error = kind(f"{', '.join(where)}: {problem}")
    error.file, error.offset, error.column = file, offset, column
    return error


def warn(message: str) -> None:
    warnings.warn(message, ResumableWarning, stacklevel=2)
