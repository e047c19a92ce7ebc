"""Remote bytes on a local disk: one file for each block, with a checksum.

Processes share a folder without an index or a lock, so a kill at any moment leaves at most one bad file.
A block is in one of 256 subfolders, by its hash. Those form groups, and each group keeps to its part of the size.
"""

import os
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import BinaryIO

import xxhash

from ..errors import logger

BLOCK = 128 << 10
_FOLDERS, _CHECKSUM = 256, 8
_BLOCKS_A_GROUP = 4096  # or more, so that chance fills the groups alike
_HEADROOM = 0.04
"""A group is trimmed before each such share of its size is written, and to so much below its size."""
_LONGEST_TRIM = 1.0  # seconds, after which its process is taken to be killed or paused
_SMALLEST = 64 * BLOCK
_OURS = re.compile(r"[0-9a-f]{32}\.block")


@dataclass(frozen=True)
class Cache:
    """Pass it as `cache=` to `rs.resumable`. It never changes a row or a state.

    >>> cache = rs.Cache("cache", max_bytes=200e9)
    """

    folder: str
    max_bytes: int

    def __init__(self, folder: str | os.PathLike[str], *, max_bytes: float) -> None:
        if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder) or "://" in os.fspath(folder):
            raise ValueError(f"A Cache needs the path of a folder on this machine, and got {folder!r:.60}.")
        if not (isinstance(max_bytes, Real) and _SMALLEST <= max_bytes < float("inf")):
            raise ValueError(f"max_bytes must be a number of at least {_SMALLEST:,}, and is {max_bytes!r:.60}.")
        object.__setattr__(self, "folder", os.path.abspath(os.path.expanduser(folder)))
        object.__setattr__(self, "max_bytes", int(max_bytes))

    def get(self, name: str) -> bytes | None:
        """None if the block is missing or damaged."""
        path = self._path(name)
        try:
            with open(path, "rb") as file:
                checksum, data = file.read(_CHECKSUM), file.read()
            os.utime(path)  # the blocks that were used longest ago are removed first
        except OSError:
            return None
        return data if checksum == _checksum(name, data) else None

    def put(self, name: str, data: bytes | memoryview) -> None:
        path = self._path(name)
        try:
            os.makedirs(self.folder, 0o700, exist_ok=True)  # the data may be private
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with _lock_of(os.getpid()):
                self._make_room(int(os.path.basename(os.path.dirname(path)), 16))
                with open(path, "wb") as file:
                    file.writelines([_checksum(name, data), data])
        except OSError as error:
            with suppress(OSError):
                os.unlink(path)
            _report(self.folder, error.strerror)

    def _path(self, name: str) -> str:
        digest = xxhash.xxh3_128_hexdigest(name.encode())
        return os.path.join(self.folder, digest[:2], f"{digest}.block")

    def _make_room(self, subfolder: int) -> None:
        """Each write draws a number, by adding a byte to its group's tally, which all processes can do at once.

        The first for which there is no room trims the group and empties the tally. Later ones wait, and draw again.
        """
        groups = min(_FOLDERS, 1 << max(0, (self.max_bytes // BLOCK // _BLOCKS_A_GROUP).bit_length() - 1))
        group, size = subfolder % groups, self.max_bytes / groups
        room = int(_HEADROOM * size / BLOCK)
        with open(os.path.join(self.folder, f"written-{group}"), "ab", buffering=0) as tally:
            while (number := _draw(tally)) > room:
                if number == room + 1 or not _is_emptied_soon(tally, number):
                    self._trim(range(group, _FOLDERS, groups), size - room * BLOCK)
                    tally.truncate(0)

    def _trim(self, subfolders: range, size: float) -> None:
        found = []
        for number in subfolders:
            with suppress(FileNotFoundError), os.scandir(os.path.join(self.folder, f"{number:02x}")) as entries:
                for entry in (each for each in entries if _OURS.fullmatch(each.name)):
                    with suppress(FileNotFoundError):  # another process is trimming too
                        found.append(((status := entry.stat()).st_mtime_ns, status.st_size, entry.path))
        excess = sum(own for _, own, _ in found) - size
        for _, own, path in sorted(found):
            if excess <= 0:
                return
            excess -= own
            with suppress(FileNotFoundError):
                os.unlink(path)


@cache
def _lock_of(process: int) -> threading.Lock:
    """A trim misses the blocks that have a number and are not written yet, so each process has only one of those."""
    return threading.Lock()


def _draw(tally: BinaryIO) -> int:
    tally.write(b".")
    return tally.tell()


def _is_emptied_soon(tally: BinaryIO, number: int) -> bool:
    end = time.monotonic() + _LONGEST_TRIM
    while time.monotonic() < end:
        if os.fstat(tally.fileno()).st_size < number:
            return True
        time.sleep(0.002)
    return False


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(data, seed=xxhash.xxh3_64_intdigest(name.encode()))


@cache
def _report(folder: str, problem: str | None) -> None:
    logger.warning("The cache in %s cannot be written (%s), so what it lacks is fetched each time.", folder, problem)
