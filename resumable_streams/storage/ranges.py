"""Reading a list of byte ranges in order, with the next remote ones fetched in the background."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from .background import Task
from .cache import BLOCK
from .file import FIRST_READ, File

_LOCAL_READ = 1 << 20
# A caller that asks for more than this knows how much it needs, so its request is not rounded up further.
_SMALL_READ = 128 << 10
_WINDOW_READ = 2 << 20


class Ranges:
    """Reads the byte ranges `wanted` as one stream. Remote ones are fetched ahead, several at a time.

    Streams that are read side by side, such as columns, each take a `fraction` of the file's read-ahead.
    """

    def __init__(self, file: File, wanted: Iterable[tuple[int, int]], fraction: float = 1) -> None:
        self._file, self._fraction = file, fraction
        self._wanted: deque[tuple[int, int]] = deque()
        self.extend(wanted)
        self._requests: deque[Callable[[], bytes]] = deque()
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
        backend, read_ahead = self._file.backend, self._file.read_ahead
        if not backend.remote or not self._wanted:
            return
        ahead, window = int(read_ahead.ahead * self._fraction), int(read_ahead.window_left * self._fraction)
        target = max(size, ahead, window) if backend.seeks else size
        step = self._step if ahead or size <= _SMALL_READ else FIRST_READ
        while self._wanted and self._asked < target and len(self._requests) < (16 if backend.seeks else 1):
            start, stop = self._take(max(step, size - self._asked, min(window - self._asked, _WINDOW_READ)))
            read = partial(self._file.read, start, stop)
            self._requests.append(partial(bytes, kept) if (kept := self._file.kept(start, stop)) else Task(read).result)
            self._asked += stop - start

    @property
    def _step(self) -> int:
        return max(FIRST_READ, int(self._file.read_ahead.request * self._fraction))

    def _take(self, size: int) -> tuple[int, int]:
        start, stop = self._wanted.popleft()
        if self._file.backend.cache:  # or two requests that are under way together would both fetch a block
            size += -(start + size) % BLOCK
        size = len(self._file.kept(start, stop)) or size
        if start + size < stop:
            self._wanted.appendleft((start + size, stop))
        return start, min(stop, start + size)

    def peek(self, size: int) -> bytes:
        """The next `size` bytes, which stay unread."""
        parts, have = [self._buffer[self._used :]], len(self._buffer) - self._used
        while have < size:
            self.start(size)
            if not (data := self._next_buffer(size - have)):
                break
            parts.append(data)
            have += len(data)
        self._buffer, self._used = b"".join(parts), 0
        return self._buffer[:size]

    def _next_buffer(self, missing: int) -> bytes:
        if self._requests:
            return self._requests.popleft()()
        if not self._wanted:
            return b""
        data = self._file.read(*self._take(max(missing, min(self._step, _LOCAL_READ))))
        self._asked += len(data)
        return data

    def read(self, size: int) -> bytes:
        """The next `size` bytes; fewer only at the end."""
        parts, missing = [], size
        while missing:
            self.start(missing)
            if not self._buffer:
                self._buffer = self._next_buffer(missing)
                if not self._buffer:
                    break
            part = self._buffer[self._used : self._used + missing]
            parts.append(part)
            self._used += len(part)
            self._asked -= len(part)
            missing -= len(part)
            self._file.read_ahead.consumed += len(part)
            if self._used == len(self._buffer):
                self._buffer, self._used = b"", 0
        return b"".join(parts)
