"""Finding pages without a page index, once for all the lanes of a process that enter the same column chunk."""

import os
import threading
from collections.abc import Iterator
from itertools import count
from weakref import WeakValueDictionary

from ...storage.file import File
from .footer import ColumnChunk, Footer
from .pages import Page, read_header, walk


class _Walk:
    def __init__(self) -> None:
        self.pages: list[Page] = []
        self.lock = threading.Lock()


# A walk lasts as long as one of the footers that used it, which is while its file is open.
_walks: WeakValueDictionary[tuple[str, int, int], _Walk] = WeakValueDictionary()
_lock = threading.Lock()


def shared_walk(file: File, footer: Footer, chunk: ColumnChunk) -> Iterator[Page]:
    """The chunk's pages. Each header takes a request, which the first lane to need it makes."""
    if not file.backend.remote:
        yield from walk(file, chunk, chunk.start)
        return
    with _lock:
        shared = _walks.setdefault((file.shard.url, footer.digest, chunk.start), _Walk())
    footer.walks[chunk.start] = shared
    offset = chunk.start
    for number in count():
        if offset >= chunk.stop:
            return
        if number == len(shared.pages):
            with shared.lock:
                if number == len(shared.pages):
                    shared.pages.append(read_header(file, chunk, offset))
        yield shared.pages[number]
        offset = shared.pages[number].stop


def _forget_walks() -> None:
    """A fork can copy a lock while it is held."""
    global _lock
    _lock = threading.Lock()
    _walks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_walks)
