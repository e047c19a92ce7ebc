"""The parts of an hf:// URL."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from ....errors import StorageError

_URL = re.compile(r"hf://(?:(dataset|space|model|bucket)s/)?([^/@]+(?:/[^/@]+)?)(?:@(refs/\w+/\w+|[^/]+))?/(.*)")


class Repository(NamedTuple):
    """A repository at one revision, or a bucket."""

    kind: str
    name: str
    revision: str
    root: str
    """The part of the URL before the path of a file, as `HfFileSystem` names it."""

    @property
    def pinned(self) -> bool:
        """Whether the revision is a commit, whose files can never change."""
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision))

    def resolve_url(self, endpoint: str, path: str) -> str:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        revision = "" if self.kind == "bucket" else f"{quote(self.revision, safe='')}/"
        return f"{endpoint}/{prefix}{self.name}/resolve/{revision}{quote(path)}"


def split_url(url: str) -> tuple[Repository, str]:
    """`HfFileSystem.resolve_path` does the same, at the price of an API call in every worker."""
    match = _URL.fullmatch(url)
    if not match:
        raise StorageError(f"{url} names no file on the Hub. The form is hf://datasets/OWNER/NAME@REVISION/PATH.")
    kind, name, revision, path = match.groups()
    root = url[len("hf://") : match.start(4) - 1]
    return Repository(kind or "model", name, unquote(revision or "main"), root), path


def hub_revision(root: str) -> tuple[str, str | None]:
    """`root` without its Hub commit, and that commit."""
    match = _URL.fullmatch(root)
    return (root.replace(f"@{match[3]}", "", 1), match[3]) if match and match[3] else (root, None)
