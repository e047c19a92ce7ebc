"""A file or a folder of a checkpoint, on a disk or at any URL that fsspec knows."""

import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ..storage.settings import redact
from .atomic import replace_file, sync_folder

StorageOptions = Mapping[str, object]


@dataclass(frozen=True)
class Location:
    """Few operations, each of which a disk and an object store can both do safely.

    >>> file = Location.of("memory://run") / "note.txt"
    >>> file.write(b"saved")
    >>> file.parent.names(), file.read()
    (['note.txt'], b'saved')
    """

    path: str
    remote: fsspec.AbstractFileSystem | None = None
    """None for a disk, where a write must also outlast a loss of power."""

    @classmethod
    def of(cls, folder: "Folder", options: StorageOptions | None = None) -> "Location":
        if isinstance(folder, Location):
            return folder
        # A path of universal_pathlib shows its URL only as text.
        if "://" not in (url := str(folder)):
            return cls(os.fspath(folder))
        filesystem, path = fsspec.url_to_fs(url, **(options or getattr(folder, "storage_options", {})))
        return cls(path, None if isinstance(filesystem, LocalFileSystem) else filesystem)

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path.rstrip('/')}/{name}" if self.remote else os.path.join(self.path, name))

    def __str__(self) -> str:
        return redact(self.remote.unstrip_protocol(self.path)) if self.remote else self.path

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> "Location":
        return replace(self, path=os.path.dirname(self.path))

    def is_file(self) -> bool:
        if not self.remote:
            return os.path.isfile(self.path)
        self.remote.invalidate_cache(self.path)
        return bool(self.remote.isfile(self.path))

    def names(self) -> list[str]:
        """Of all that the folder holds now. Empty if it is no folder."""
        try:
            if not self.remote:
                return sorted(os.listdir(self.path or "."))
            self.remote.invalidate_cache(self.path)  # other ranks write here too
            paths = (path.rstrip("/") for path in self.remote.ls(self.path, detail=False))
            return sorted(os.path.basename(path) for path in paths if path != self.path.rstrip("/"))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self) -> bytes:
        if not self.remote:
            return Path(self.path).read_bytes()
        self.remote.invalidate_cache(self.path)  # a listing from before another rank's write would hide the file
        return bytes(self.remote.cat_file(self.path))

    def write(self, data: bytes) -> None:
        """A kill at any moment leaves either the previous file or the new one."""
        if not self.remote:
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
            replace_file(Path(self.path), data)
        elif self.remote.async_impl:  # an object store, which shows an object only once it is whole
            self.remote.pipe_file(self.path, data)
        else:
            self.remote.makedirs(self.parent.path, exist_ok=True)
            temporary = self.parent / f".{self.name}.{secrets.token_hex(4)}.tmp"
            self.remote.pipe_file(temporary.path, data)
            self.remote.mv(temporary.path, self.path)

    def remove(self) -> None:
        """Another writer may have been first."""
        with suppress(FileNotFoundError):
            if self.remote:
                self.remote.rm_file(self.path)
            else:
                os.unlink(self.path)

    def modified(self) -> float:
        return float(self.remote.modified(self.path).timestamp()) if self.remote else os.stat(self.path).st_mtime

    def sync(self) -> None:
        """Make what has been written to this folder, or removed from it, last."""
        if not self.remote:
            sync_folder(Path(self.path))


Folder = str | os.PathLike[str] | Location
