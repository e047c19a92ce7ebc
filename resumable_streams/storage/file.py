"""One open file, from which byte ranges are read with retries, and the policy for reading ahead."""

import os
import threading

from ..errors import BadDataError, LimitError, bad_data
from .anchors import Mark, mark_of, marked_range
from .backends import backend_for
from .background import Abandoned, exiting
from .retry import MissingError, retrying
from .settings import Shard, Store, protocol_of, redact

FIRST_READ = 256 << 10


class ReadAhead:
    """Decides how far ahead to fetch for a list of files that are read one after another.

    It starts at nothing, so that a resume fetches little, and grows with the bytes that are used, up to 16 MiB.
    `neighbours` is the number of lists that a lane reads at once; they share that budget.
    """

    def __init__(self, neighbours: int = 1, resumed: bool = False) -> None:
        # A resume may have to read two shuffle windows, where a fresh start reads one. Its read-ahead grows half as
        # fast, so that it fetches no more than twice as much in all.
        self._growth = (4 if neighbours == 1 else 2) // (1 + resumed)
        self.consumed, self.alone = 0, neighbours == 1
        self.most_ahead = max(2 << 20, (16 << 20) // neighbours)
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
        if self._closed:
            file.close()

    def remove_file(self, file: "File") -> None:
        self._open_files.discard(file)

    @property
    def flowing(self) -> bool:
        """Whether the reader has gone past two blocks of rows. A resume may need two just for its first row."""
        return self.blocks > 1

    @property
    def ahead(self) -> int:
        """How many bytes to fetch before they are needed."""
        return min(self._growth * max(0, self.consumed - (0 if self.flowing else 8 << 20)), self.most_ahead)

    @property
    def request(self) -> int:
        """How many bytes to ask for in one request."""
        return max(
            FIRST_READ,
            min(self.wanted, self.most_ahead),
            min(self.consumed // 2, self.most_ahead // 4 if self.ahead else 1 << 20),
        )


class File:
    """One version of one shard. Reads are retried, and raise `DataChangedError` if the file changes."""

    def __init__(self, shard: Shard, store: Store, read_ahead: ReadAhead | None = None) -> None:
        self.shard, self.store, self.size = shard, store, shard.size
        self.label = redact(shard.url) or shard.name
        self.read_ahead = read_ahead or ReadAhead()
        self.backend = backend_for(protocol_of(shard.url))(shard, store)
        self._closed = threading.Event()
        self._kept = (0, b"")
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
        parts = [kept] if (kept := self.kept(start, stop)) else []

        def reached() -> int:
            return start + sum(map(len, parts))

        def attempt() -> None:
            self.check_open()
            try:
                if reached() < stop:
                    self.backend.fetch(reached(), stop, parts)
                if reached() < stop:
                    raise ConnectionError
            except Exception:
                self.check_open()  # a request that fails after `close` is neither logged nor retried
                raise

        try:
            retrying(attempt, self.label, self.store.retry, reached, self._closed.wait)
        except MissingError as error:
            raise self.backend.changed(f"was removed after the stream was made: {error}".rstrip(".")) from None
        self.read_ahead.fetched += reached() - start - len(kept)
        return b"".join(parts)

    def keep(self, start: int, stop: int) -> bytes:
        """Read a range that is about to be asked for again."""
        self._kept = (start, self.read(start, stop))
        return self._kept[1]

    def kept(self, start: int, stop: int) -> bytes:
        """As much of this range as `keep` holds, from its start."""
        offset, data = self._kept
        return data[start - offset : stop - offset] if start >= offset else b""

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
            self.backend.close()


_OR_SKIP = 'or pass on_bad_row="skip" to go on without the rest of it.'
