"""Encrypting windows, which are decoded data, so that a checkpoint can be shared.

The key comes from the file's own bytes at the window's place. So whoever can read the file can resume, with no secret
to keep, and nobody else can read the window. The cipher is AES-SIV, which needs no nonce: a window always has the same
sealed form, and so the same name in a state.
"""

import base64
import hashlib
from contextlib import closing

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from ..anchors import Restart
from ..chunks import Feed, UnusableRestart
from ..file import File
from ..settings import Shard, Store

KEY_BYTES = 4096
"""Of the file. A restart is taken only where that many are left, since a few could be guessed."""


def sealed(window: bytes, file_bytes: bytes) -> Restart:
    """The keys of a restart that hold its window. `file_bytes` begin at the restart."""
    return {"window": base64.b64encode(_cipher(file_bytes).encrypt(window, None)).decode(), "sealed": True}


def window_of(restart: Restart, feed: Feed) -> bytes:
    """`feed` stands at the restart."""
    data = base64.b64decode(restart["window"])
    if "sealed" not in restart:  # formats 1 and 2
        return data
    feed.have(KEY_BYTES)
    try:
        return _cipher(feed.data).decrypt(data, None)
    except InvalidTag:
        raise UnusableRestart from None


def sealed_restart(restart: Restart, shard: Shard, store: Store) -> Restart:
    """For one with a plain window, from a state of format 1 or 2."""
    inner = restart.get("inner", restart)
    if inner["raw"] + KEY_BYTES > shard.size:
        return restart
    with closing(File(shard, store)) as file:
        inner = inner | sealed(base64.b64decode(inner["window"]), file.read(inner["raw"], inner["raw"] + KEY_BYTES))
    return restart | Restart(inner=inner) if "inner" in restart else inner


def _cipher(file_bytes: bytes) -> AESSIV:
    return AESSIV(hashlib.sha256(b"resumable_streams window" + file_bytes[:KEY_BYTES]).digest())
