"""Sizes and tags of Hub files, in as few API calls as possible. Every rank makes them against the same limit."""

import posixpath
from collections.abc import Collection, Iterable
from itertools import islice

from huggingface_hub import HfApi, HfFileSystem
from huggingface_hub.hf_api import BlobLfsInfo, RepoFile

from ...retry import MissingError
from ...settings import Store
from ..base import Entry
from ..filesystems import retrying_listing
from .client import account_of
from .paths import Repository, split_url

_PATHS_A_CALL = 500  # as many as huggingface_hub itself asks about at once
_ENTRIES_A_PAGE = 1000
_FEW_PATHS = 2 * _PATHS_A_CALL


def measure_on_hub(urls: Iterable[str], store: Store) -> dict[str, Entry]:
    repositories: dict[Repository, dict[str, str]] = {}
    for url in urls:
        repository, path = split_url(url)
        repositories.setdefault(repository, {})[path] = url
    return {
        url_of[path]: entry
        for repository, url_of in repositories.items()
        for path, entry in _Listing(repository, store).measure(url_of).items()
    }


def _entry(size: int, tag: str, lfs: BlobLfsInfo | None) -> Entry:
    """A large file of a repository is listed by the hash of its pointer, and resolves to that of its content."""
    return Entry(size, tag, version=lfs.sha256 if lfs else tag)


class _Listing:
    def __init__(self, repository: Repository, store: Store) -> None:
        self._repository, self._store = repository, store
        account = account_of(store)
        self._api = HfApi(endpoint=account.endpoint, token=account.token)

    def measure(self, paths: Collection[str]) -> dict[str, Entry]:
        # A branch or a bucket may have changed since it was cached, so it is asked again where that is cheap.
        entries = self._cached(paths) if self._repository.pinned or len(paths) > _FEW_PATHS else {}
        what, missing = f"hf://{self._repository.root}", [path for path in paths if path not in entries]
        try:
            if len(missing) > _FEW_PATHS and self._repository.kind != "bucket":
                retrying_listing(lambda: self._walk_tree(missing, entries), what, self._store)
            retrying_listing(
                lambda: self._ask_by_path([p for p in missing if p not in entries], entries), what, self._store
            )
        except MissingError:
            pass
        return dict(entries)

    def _cached(self, paths: Collection[str]) -> dict[str, Entry]:
        """What `load_dataset` has left in any `HfFileSystem`. There is one for each thread and set of options."""
        root = f"{self._repository.root}/"
        wanted = {root + path for path in paths}
        folders = {posixpath.dirname(name) for name in wanted}
        return {
            details["name"].removeprefix(root): _entry(
                details["size"], details.get("blob_id") or details["xet_hash"], details.get("lfs")
            )
            for fs in list(HfFileSystem._cache.values())
            if fs.endpoint.rstrip("/") == self._api.endpoint
            for folder in folders
            for details in fs.dircache.get(folder, ())
            if details["name"] in wanted and details["type"] == "file"
        }

    def _walk_tree(self, paths: list[str], entries: dict[str, Entry]) -> None:
        """Page through the folder above `paths`, for no more calls than asking by path would take."""
        kind, name, revision, _ = self._repository
        folder = posixpath.commonpath(paths) or None
        tree = self._api.list_repo_tree(name, folder, recursive=True, revision=revision, repo_type=kind)
        wanted = set(paths)
        for item in islice(tree, len(paths) // _PATHS_A_CALL * _ENTRIES_A_PAGE):
            if isinstance(item, RepoFile) and item.path in wanted:
                entries[item.path] = _entry(item.size, item.blob_id, item.lfs)
                wanted.remove(item.path)
                if not wanted:
                    return

    def _ask_by_path(self, paths: list[str], entries: dict[str, Entry]) -> None:
        """Entries are added as they come, so that a retry asks only for the rest."""
        kind, name, revision, _ = self._repository
        if kind == "bucket":
            for file in self._api.get_bucket_paths_info(name, paths):
                entries[file.path] = _entry(file.size, file.xet_hash, None)
            return
        for first in range(0, len(paths), _PATHS_A_CALL):
            batch = paths[first : first + _PATHS_A_CALL]
            for item in self._api.get_paths_info(name, batch, revision=revision, repo_type=kind):
                if isinstance(item, RepoFile):
                    entries[item.path] = _entry(item.size, item.blob_id, item.lfs)
