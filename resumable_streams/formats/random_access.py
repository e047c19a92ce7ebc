"""A `File` as the seekable object that Arrow's readers want, for formats with a footer."""

from collections.abc import Callable

from ..storage.anchors import Mark, mark_of
from ..storage.chunks import CHUNK, Damage
from ..storage.file import File
from .arrow_errors import ArrowSource
from .base import Anchor


def identify(file: File, anchor: Anchor | None) -> Mark:
    """Fetch the end of the file, where the footer is, and check it against `anchor`."""
    if anchor and (mark := anchor["mark"]):
        file.verify(mark)
        return list(mark)
    start = max(0, file.size - CHUNK)
    return mark_of(start, file.keep(start, file.size))


class RandomAccess(ArrowSource):
    """With `read`, the bytes come from that function and `file` gives only the size."""

    def __init__(self, file: File, read: Callable[[int, int], bytes] | None = None) -> None:
        self._size, self._read, self._at = file.size, read or file.read, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def fetch(self, size: int) -> bytes:
        if self._at < 0:
            raise Damage("the footer is corrupt: it points before the start of the file")
        data = self._read(self._at, self._size if size < 0 else self._at + size)
        self._at += len(data)
        return data
