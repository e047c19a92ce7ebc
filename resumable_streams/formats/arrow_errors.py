"""Telling damage from the other errors that come out of pyarrow."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from ..storage.chunks import Damage

# pyarrow reports some failed allocations as plain OSErrors.
_NO_MEMORY = re.compile(r"bad_alloc|out of memory|not enough memory|alloc of size \d+ failed|allocation_failed", re.I)


class ArrowSource(io.RawIOBase):
    """A file that pyarrow reads. It keeps the errors of its own reads, which pyarrow may report as corrupt data."""

    error: BaseException | None = None

    def fetch(self, size: int) -> bytes:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        try:
            return self.fetch(size)
        except BaseException as error:
            self.error = error
            raise


@contextmanager
def decoding(what: str, source: ArrowSource | None = None) -> Iterator[None]:
    """Turns pyarrow's errors about `what` into `Damage`.

    Put only calls to pyarrow inside. A bug of ours would otherwise look like damage, and rows could be skipped for it.
    """
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        if source is not None and source.error is not None:
            raise source.error from source.error.__cause__
        if isinstance(error, MemoryError):
            raise
        if _NO_MEMORY.search(str(error)):
            raise MemoryError(str(error)) from error
        raise Damage(f"{what} is corrupt ({summary_of(error)})") from None
    finally:
        # The error's traceback holds pyarrow's reader, and that holds the source where the collector cannot see it.
        if source is not None and sys.exc_info()[1] is not None:
            source.error = None


def summary_of(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
