"""Writing a file so that a kill at any moment leaves either the previous file or the new one."""

import errno
import os
import secrets
from pathlib import Path


def replace_file(path: Path, data: bytes) -> None:
    """The temporary file is `.NAME.RANDOM.tmp`. Other writers may remove it, as they cannot tell it from a leftover."""
    while not _try_to_replace(path, data):
        pass  # each other writer removes temporary files only once, so this ends


def _try_to_replace(path: Path, data: bytes) -> bool:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    file = temporary.open("wb")
    try:
        with file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # NFS gives the second
            return False
        raise
    finally:
        temporary.unlink(missing_ok=True)
    return True


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
