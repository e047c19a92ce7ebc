"""A frame's checksum, across a restart.

A restarted decoder has not seen the frame's beginning, so it cannot check the hash at its end. We keep that hash
ourselves, and save its state with each checkpoint. The xxhash package has no way to do so, but on most platforms its C
functions can be called with a state of our own. Without that state, the frame is decoded once more at its end.
"""

import ctypes
import importlib
from functools import cache

from ...chunks import Damage, Feed
from ...file import File
from ..frames import read_frames

STATE_BYTES = 88  # of XXH64_state_t


@cache
def _library() -> ctypes.CDLL | None:
    library = ctypes.CDLL(importlib.import_module("xxhash._xxhash").__file__)
    if not all(hasattr(library, f"XXH64_{name}") for name in ("reset", "update", "digest")):
        return None
    library.XXH64_digest.restype = ctypes.c_uint64
    return library


class RunningHash:
    """XXH64, whose last four bytes end a frame."""

    def __init__(self, library: ctypes.CDLL, state: bytes | None) -> None:
        self._library, self._state = library, (ctypes.c_uint64 * (2 * STATE_BYTES // 8))()  # with room to spare
        library.XXH64_reset(self._state, ctypes.c_uint64(0))
        if state:
            ctypes.memmove(self._state, state, STATE_BYTES)

    @classmethod
    def of(cls, state: bytes | None = None) -> "RunningHash | None":
        """`state` is what `saved` gave. None on a platform where this cannot be done."""
        library = _library()
        # The C code trusts the count of bytes in its buffer of 32.
        is_sound = state is None or (len(state) == STATE_BYTES and int.from_bytes(state[72:76], "little") < 32)
        return cls(library, state) if library and is_sound else None

    def update(self, data: bytes) -> None:
        self._library.XXH64_update(self._state, data, ctypes.c_size_t(len(data)))

    def saved(self) -> bytes:
        """It holds some of the last bytes, so it belongs in the sealed window. Those left over are cleared."""
        state = bytes(self._state)[:STATE_BYTES]
        used = int.from_bytes(state[72:76], "little")
        return state[: 40 + used].ljust(72, b"\0") + state[72:]

    def checksum(self) -> bytes:
        return int(self._library.XXH64_digest(self._state) & 0xFFFFFFFF).to_bytes(4, "little")


def damage_before(file: File, stop: int) -> Damage | None:
    """What decoding the file from its start finds in the frames that end at `stop` or earlier."""
    try:
        for chunk in read_frames("zstd", Feed(file, 0), 0):
            if chunk.restart and chunk.restart["raw"] >= stop:
                break
    except Damage as damage:
        return damage
    return None
