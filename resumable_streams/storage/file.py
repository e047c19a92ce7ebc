"""One open file, from which byte ranges are read with retries, and the policy for reading ahead."""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from itertools import count
from weakref import WeakSet

from ..errors import BadDataError, LimitError, bad_data
from .activity import waiting_for_storage
from .anchors import Mark, mark_of, marked_range
from .backends import backend_for
from .background import Abandoned, Task, exiting
from .known import KnownFile
from .retry import MissingError, retrying
from .settings import Shard, Store, protocol_of, redact

FIRST_READ = 256 << 10
PROCESS_BUDGET = 64 << 20
"""The bytes that all the readers of a process may together have fetched or decoded before they are needed."""
_LONGEST_JOINED, _HEAD = 4 << 20, 256

_reading: "WeakSet[ReadAhead]" = WeakSet()  # those that have a file open

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reading.clear)


class ReadAhead:
    """Decides how far ahead to fetch for a list of files that are read one after another.

    It starts at nothing, so that a resume fetches little, and grows with the bytes that are used, up to 16 MiB.
    `neighbours` is the number of lists that a lane reads at once; they share those 16 MiB. All the lists of a process
    share `PROCESS_BUDGET`.
    """

    def __init__(self, neighbours: int = 1, resumed: bool = False) -> None:
        # A resume under a shuffle must read a window or two before its first row, and should fetch little beyond.
        if neighbours == 1:
            self._growth = 2.0 if resumed else 4.0
        else:
            self._growth = 0.5 if resumed else 2.0
        self.consumed, self.alone = 0, neighbours == 1
        self.most_ahead = max(2 << 20, (16 << 20) // neighbours)
        """It also decides which Parquet groups are fetched whole, so it must not depend on the process."""
        self.window_rows = self.window_bytes = 0
        """What a resume needs from these files before its first row. The reader turns the rows into bytes."""
        self.blocks = self.fetched = 0
        self.wanted = 0
        """How many bytes are still missing from a long record that is being read."""
        self._open_files: set[File] = set()
        self._closed = False

    def close(self) -> None:
        """Close the files that were opened with this object, and any that are opened with it later."""
        self._closed = True
        for file in self._open_files.copy():
            file.close()

    def add_file(self, file: "File") -> None:
        # The file is added before the check, so a `close` on another thread cannot miss it. A lock would do too, but
        # a fork can copy one while it is held.
        self._open_files.add(file)
        _reading.add(self)
        if self._closed:
            file.close()

    def remove_file(self, file: "File") -> None:
        self._open_files.discard(file)
        if not self._open_files:
            _reading.discard(self)

    @property
    def allowance(self) -> int:
        """This list's part of `PROCESS_BUDGET`."""
        return PROCESS_BUDGET // max(1, len(_reading))

    @property
    def window_left(self) -> int:
        """How many of `window_bytes` are still to be read. They are needed, so no budget applies to them."""
        return max(0, self.window_bytes - self.consumed)

    @property
    def flowing(self) -> bool:
        """Whether the reader has gone past two blocks of rows. A resume may need two just for its first row."""
        return self.blocks > 1

    @property
    def ahead(self) -> int:
        """How many bytes to fetch before they are needed."""
        used = self.consumed - max(self.window_bytes, 0 if self.flowing else 8 << 20)
        return min(int(self._growth * max(0, used)), self.most_ahead, self.allowance)

    @property
    def request(self) -> int:
        """How many bytes to ask for in one request."""
        largest = min(self.most_ahead // 4 if self.ahead else 1 << 20, self.allowance // 2)
        used = self.consumed - self.window_bytes
        return max(FIRST_READ, min(self.wanted, self.most_ahead), min(used // 2, largest))


class File:
    """One version of one shard. Reads are retried, and raise `DataChangedError` if the file changes."""

    def __init__(
        self, shard: Shard, store: Store, read_ahead: ReadAhead | None = None, known: KnownFile | None = None
    ) -> None:
        self.shard, self.store, self.size, self.known = shard, store, shard.size, known
        self.label = redact(shard.url) or shard.name
        self.read_ahead = read_ahead or ReadAhead()
        self.backend = known.backend if known else backend_for(protocol_of(shard.url))(shard, store)
        self._closed = threading.Event()
        self._kept = (0, b"")
        self._held: list[tuple[int, bytes]] = []
        self._pid = os.getpid()
        if read_ahead:
            read_ahead.add_file(self)

    def check_open(self) -> None:
        """Raise `Abandoned` once nobody waits for this file, so that background work on it ends."""
        if self._closed.is_set() or (exiting.is_set() and threading.current_thread().daemon):
            raise Abandoned

    def read(self, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` to `stop` or the end of the file."""
        stop = min(stop, self.size)
        if start >= self.kept_to:  # the reading has passed those bytes
            self._kept = (0, b"")
        parts = [kept] if (kept := self.kept(start, stop)) else []

        attempts = count()

        def reached() -> int:
            return start + sum(map(len, parts))

        def attempt() -> None:
            self.check_open()
            try:
                if reached() < stop:
                    self.backend.fetch(reached(), stop, parts, is_retry=next(attempts) > 0)
                if reached() < stop:
                    raise ConnectionError
            except Exception:
                self.check_open()  # a request that fails after `close` is neither logged nor retried
                raise

        try:
            with waiting_for_storage():
                retrying(attempt, self.label, self.store.retry, reached, self._closed.wait)
        except MissingError as error:
            raise self.backend.changed(f"was removed after the stream was made: {error}".rstrip(".")) from None
        self.read_ahead.fetched += reached() - start - len(kept)
        return b"".join(parts)

    def keep(self, start: int, stop: int) -> bytes:
        """Read a range that is about to be asked for again."""
        data = self.read(start, stop)
        if not self._kept[0] <= start < stop <= self.kept_to:
            self._kept = (start, data)
        return data

    @property
    def kept_to(self) -> int:
        return self._kept[0] + len(self._kept[1])

    def head(self, read_to: int = 0) -> bytes:
        """The first 256 bytes. Those up to `read_to` may be fetched with them."""
        if not self.known:
            return self.kept(0, _HEAD) or self.keep(0, max(_HEAD, min(read_to, FIRST_READ)))
        with self.known.lock:
            if not self.known.head:  # with a file of its own, which drops nothing that this one keeps
                self.known.head = File(self.shard, self.store, known=self.known).read(0, _HEAD)
        return self.known.head

    def hold(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Like `keep` for many small ranges, in place of those held before. Ranges that touch share a request."""
        joined: list[tuple[int, int]] = []
        for start, stop in sorted(ranges):
            if joined and start <= joined[-1][1] and stop - joined[-1][0] <= _LONGEST_JOINED:
                joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
            else:
                joined.append((start, stop))
        self._held = []
        tasks = [(start, Task(partial(self.read, start, stop))) for start, stop in joined[1:]]
        first = [(start, self.read(start, stop)) for start, stop in joined[:1]]
        self._held = first + [(start, task.result()) for start, task in tasks]

    def hold_tail(self, tail: bytes) -> None:
        """Like `hold`, for the file's last bytes, which an earlier visit has fetched."""
        self._held = [(self.size - len(tail), tail)]

    def forget(self) -> None:
        """Drop what `keep` and `hold` have."""
        self._kept, self._held = (0, b""), []

    def kept(self, start: int, stop: int) -> bytes:
        """As much of this range as `keep` or `hold` has, from its start."""
        held = self._held
        index = bisect_right(held, start, key=lambda each: each[0])
        for offset, data in (*held[max(0, index - 1) : index], self._kept):
            if offset <= start < offset + len(data):
                return data[start - offset : stop - offset]
        return b""

    def verify(self, mark: Mark, read_to: int = 0) -> None:
        """Raise unless the marked bytes are unchanged. The same request fetches and keeps the bytes up to `read_to`."""
        marked = marked_range(mark)
        start = marked.start
        data = self.keep(start, max(marked.stop, read_to))
        if mark_of(start, data[: len(marked)]) != mark:
            raise self.backend.changed(f"has the size it had when this state was saved, but other bytes at {start:,}")

    def bad(self, offset: int, problem: str) -> BadDataError:
        """An error for a problem whose text already gives the remedy."""
        return bad_data(self.label, offset, problem)

    def damaged(self, offset: int, problem: str) -> BadDataError:
        """An error for damage after which the rest of the file cannot be read."""
        return self.bad(offset, f'{problem}. Repair or remove the file and resume with allow={{"files"}}, {_OR_SKIP}')

    def check_record(self, offset: int, size: int) -> None:
        if size > (limit := self.store.limits.record_bytes):
            problem = (
                f"a record is longer than {limit:,} bytes. Look for missing newlines or an unclosed quote; "
                "if the record is real, pass limits=Limits(record_bytes=...)."
            )
            raise bad_data(self.label, offset, problem, LimitError)

    def close(self) -> None:
        """Stop all work on the file. A forked copy leaves the connections alone, since they are its parent's."""
        self.read_ahead.remove_file(self)
        if os.getpid() == self._pid:
            self._closed.set()
            self.forget()
            self.backend.close()


_OR_SKIP = 'or pass on_bad_row="skip" to go on without the rest of it.'
