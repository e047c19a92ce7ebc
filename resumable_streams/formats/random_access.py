"""A `File` as the seekable object that Arrow's readers want, for formats with a footer."""

import io
from collections.abc import Callable
from typing import Any

from ..storage.chunks import CHUNK
from ..storage.file import File, mark_of
from .base import Anchor


def identify(file: File, anchor: Anchor | None) -> list[Any]:
    """Fetch the end of the file, where the footer is, and check it against `anchor`."""
    if anchor:
        file.verify(anchor["mark"])
        return list(anchor["mark"])
    start = max(0, file.size - CHUNK)
    return mark_of(start, file.keep(start, file.size))


class RandomAccess(io.RawIOBase):
    def __init__(self, file: File, read: Callable[[int, int], bytes] | None = None) -> None:
        self._size, self._read, self._at = file.size, read or file.read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._read(self._at, self._size if size < 0 else self._at + size)
        self._at += len(data)
        return data
