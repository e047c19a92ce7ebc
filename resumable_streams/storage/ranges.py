"""Reading a list of byte ranges in order, with the next remote ones fetched in the background."""

from collections import deque
from collections.abc import Iterable

from .background import Task
from .file import FIRST_READ, File

_LOCAL_READ = 1 << 20
# A caller that asks for more than this knows how much it needs, so its request is not rounded up further.
_SMALL_READ = 128 << 10


class Ranges:
    """Reads the byte ranges `wanted` as one stream. Remote ones are fetched ahead, several at a time."""

    def __init__(self, file: File, wanted: Iterable[tuple[int, int]]) -> None:
        self._file = file
        self._wanted: deque[tuple[int, int]] = deque()
        self.extend(wanted)
        self._requests: deque[Task[bytes]] = deque()
        self._asked = 0  # requested and not yet handed on
        self._buffer, self._used = b"", 0

    def extend(self, wanted: Iterable[tuple[int, int]]) -> None:
        for start, stop in wanted:
            if self._wanted and self._wanted[-1][1] == start:
                start = self._wanted.pop()[0]
            if start < stop:
                self._wanted.append((start, stop))

    def start(self, size: int) -> None:
        """Make sure that `size` bytes are on their way."""
        backend, ahead = self._file.backend, self._file.read_ahead.ahead
        if not backend.remote:
            return
        target = max(size, ahead if backend.seeks else 0)
        step = self._file.read_ahead.request if ahead or size <= _SMALL_READ else FIRST_READ
        while self._wanted and self._asked < target and len(self._requests) < (16 if backend.seeks else 1):
            start, stop = self._take(max(step, size - self._asked))
            self._requests.append(Task(lambda start=start, stop=stop: self._file.read(start, stop)))  # type: ignore[misc]
            self._asked += stop - start

    def _take(self, size: int) -> tuple[int, int]:
        start, stop = self._wanted.popleft()
        size = len(self._file.kept(start, stop)) or size
        if start + size < stop:
            self._wanted.appendleft((start + size, stop))
        return start, min(stop, start + size)

    def read(self, size: int) -> bytes:
        """The next `size` bytes; fewer only at the end."""
        parts, missing = [], size
        while missing:
            self.start(missing)
            if self._used == len(self._buffer):
                if self._requests:
                    self._buffer = self._requests.popleft().result()
                elif self._wanted:
                    self._buffer = self._file.read(
                        *self._take(max(missing, min(self._file.read_ahead.request, _LOCAL_READ)))
                    )
                    self._asked += len(self._buffer)
                else:
                    break
                self._used = 0
            part = self._buffer[self._used : self._used + missing]
            parts.append(part)
            self._used += len(part)
            self._asked -= len(part)
            missing -= len(part)
        self._file.read_ahead.consumed += size - missing
        return b"".join(parts)
