"""A stand-in for the Hugging Face Hub and its CDN, with a private dataset and a bucket.

Like the real one, it signs URLs that expire, binds a URL to the Range of the request that resolved it, counts API calls
and resolves in fixed windows, and serves small files itself.
"""

import hashlib
import json
import math
import re
import socket
import time
from collections import Counter
from functools import lru_cache
from itertools import count
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from .server import FileServer

TOKEN = "hf_secretstandintoken"
REPO = "team/corpus"
BUCKET = "team/bucket"
COMMIT = "a" * 40
PAGE = 1000
_ROUTES = [
    ("info", rf"/api/datasets/{REPO}(?:/revision/(?P<revision>[^/]+))?"),
    ("tree", rf"/api/datasets/{REPO}/tree/(?P<revision>[^/]+)/?(?P<path>.*)"),
    ("paths_info", rf"/api/datasets/{REPO}/paths-info/(?P<revision>[^/]+)"),
    ("resolve", rf"/datasets/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
    ("small_file", rf"/api/resolve-cache/datasets/{REPO}/(?P<revision>[^/]+)/(?P<path>.+)"),
    ("info", r"/api/buckets/team/(?P<revision>bucket)"),
    ("tree", r"/api/buckets/team/(?P<revision>bucket)/tree/?(?P<path>.*)"),
    ("paths_info", r"/api/buckets/team/(?P<revision>bucket)/paths-info"),
    ("resolve", r"/buckets/team/(?P<revision>bucket)/resolve/(?P<path>.+)"),
]


class Hub(FileServer):
    """A folder of `root` named by 40 hex digits is a commit, and `head` is the one that "main" means. The folder
    "bucket" is the bucket."""

    def __init__(self, root, cdn):
        super().__init__(root)
        self.cdn, self.head, self.token = cdn, COMMIT, TOKEN
        self.virtual = {}
        """By commit, a tree that is not on the disk: each path in the repository, and the real file behind it."""
        self.largest_in_git = -1
        """Files of up to this size are served by the Hub itself."""
        self.url_lifetime = 3600
        self.limit(api=1000, resolvers=5000, window=300)

    def limit(self, api, resolvers, window, used_up=False):
        """The next request begins a window with these limits. With `used_up`, another job has used all of it."""
        self._limits, self._window = {"api": api, "resolvers": resolvers}, window
        self._began = None
        self._used = Counter({(0, kind): most * used_up for kind, most in self._limits.items()})

    def reset(self):
        super().reset()
        self.api_calls, self.resolves, self.rate_limited = 0, Counter(), 0

    def answer(self, request):
        url = urlsplit(request.path)
        path = unquote(url.path)
        kind = "resolvers" if "/resolve" in path else "api"
        with self._lock:
            self._began = self._began or time.monotonic()
            window, into = divmod(time.monotonic() - self._began, self._window)
            self._used[window, kind] += 1
            left = self._limits[kind] - self._used[window, kind]
            self.rate_limited += left < 0
            self.api_calls += kind == "api"
        limit = {
            "RateLimit": f'"{kind}";r={max(0, left)};t={math.ceil(self._window - into)}',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={self._limits[kind]};w={self._window}',
        }
        status, headers, body = (429, {}, b"{}") if left < 0 else self._route(request, path)
        return status, headers | limit, body

    def _route(self, request, path):
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b"{}"
        for action, pattern in _ROUTES:
            if match := re.fullmatch(pattern, path):
                commit = self.head if match["revision"] in (None, "main") else match["revision"]
                return getattr(self, f"_{action}")(request, commit, match.groupdict().get("path", ""))
        return 404, {}, b"{}"

    def _files(self, commit):
        folder = self.root / commit
        return self.virtual.get(commit) or {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}

    def _file(self, commit, path):
        file = self.virtual[commit].get(path) if commit in self.virtual else self.root / commit / path
        return file if file and file.is_file() else None

    def _info(self, request, commit, _):
        if commit == "bucket":
            return _json({"id": BUCKET, "private": True, "createdAt": _TIME, "size": 0, "totalFiles": 0})
        return _json({"id": REPO, "sha": commit, "private": True, "siblings": []})

    def _tree(self, request, commit, folder):
        url, files = urlsplit(request.path), self._files(commit)
        query = parse_qs(url.query)
        recursive = query.get("recursive", [str(commit == "bucket")])[0].lower() == "true"
        prefix = f"{folder.rstrip('/')}/" if folder else ""
        names = {name for name in files if name.startswith(prefix)}
        if not names and commit != "bucket":
            return _not_found(commit)
        for parent in {name.rpartition("/")[0] for name in names} if commit != "bucket" or not recursive else ():
            while len(parent) > len(prefix):
                names.add(parent)
                parent = parent.rpartition("/")[0]
        names = sorted(name for name in names if recursive or "/" not in name[len(prefix) :])
        start, headers = int(query.get("cursor", [0])[0]), {}
        if start + PAGE < len(names):
            headers["Link"] = f'<{self.address}{url.path}?recursive={recursive}&cursor={start + PAGE}>; rel="next"'
        return _json([self._entry(commit, name, files.get(name)) for name in names[start : start + PAGE]], headers)

    def _paths_info(self, request, commit, _):
        asked = parse_qs(request.body.decode()).get("paths") or json.loads(request.body)["paths"]
        if len(asked) > PAGE:
            return 413, {}, b"{}"
        return _json([self._entry(commit, path, file) for path in asked if (file := self._file(commit, path))])

    def _entry(self, commit, path, file):
        if file is None:
            return {"type": "directory", "path": path, "oid": "0" * 40, "uploadedAt": _TIME}
        size, blob_id, sha256, xet_hash = hashes(file)
        entry = {"type": "file", "path": path, "size": size}
        if commit == "bucket":
            return entry | {"xetHash": xet_hash, "mtime": _TIME}
        large = {"lfs": {"oid": sha256, "size": size, "pointerSize": 130}, "xetHash": xet_hash}
        return entry | {"oid": blob_id} | (large if size > self.largest_in_git else {})

    def _resolve(self, request, commit, path):
        if not (file := self._file(commit, path)):
            return _not_found(commit)
        with self._lock:
            self.resolves[path] += 1
        size, blob_id, sha256, xet_hash = hashes(file)
        headers = {"X-Repo-Commit": commit, "ETag": f'W/"of-the-redirect-{next(_serial)}"'}
        if size <= self.largest_in_git and commit != "bucket":
            location = f"/api/resolve-cache/datasets/{REPO}/{commit}/{quote(path)}?etag=%22{blob_id}%22"
            return 307, headers | {"Location": location, "X-Linked-ETag": f'"{blob_id}"'}, b"Temporary Redirect"
        location = self.cdn.sign(file, path, self.url_lifetime, request.headers.get("Range"))
        headers |= {"Location": location, "X-Linked-Size": size, "X-Xet-Hash": xet_hash}
        return 302, headers | ({} if commit == "bucket" else {"X-Linked-ETag": f'"{sha256}"'}), b"Found"

    def _small_file(self, request, commit, path):
        with self._lock:
            self.resolves[path] += 1
        status, headers, body = self.file_reply(request, file := self._file(commit, path))
        return status, headers | {"ETag": f'"{hashes(file)[1]}"', "X-Repo-Commit": commit}, body


class Cdn(FileServer):
    """Serves only the URLs that it has signed, exactly as it wrote them."""

    def __init__(self, root):
        super().__init__(root)
        self.announces_expiry = True
        self._signed = {}

    def reset(self):
        super().reset()
        self.refusals = Counter()

    def sign(self, file, path, lifetime, only_range):
        expires = int(time.time()) + lifetime
        disposition = quote(f"inline; filename*=UTF-8''{path.rpartition('/')[2]}", safe="")
        target = f"/xet/{hashes(file)[3]}?response-content-disposition={disposition}&Signature=secret%7E{next(_serial)}"
        target += f"&Expires={expires}" if self.announces_expiry else ""
        self._signed[target] = (file, expires, only_range)
        return self.address + target

    def revoke_all(self):
        self._signed.clear()

    def answer(self, request):
        file, expires, only_range = self._signed.get(request.path, (None, 0, None))
        if "Authorization" in request.headers:
            return self._refuse(400, "only one auth mechanism allowed")
        if file is None or time.time() > expires:
            return self._refuse(403, "expired" if file else "invalid signature")
        if only_range not in (None, request.headers.get("Range")):
            return self._refuse(403, "invalid range")
        status, headers, body = self.file_reply(request, file)
        return status, headers | {"ETag": f'"edge-{next(_serial)}"'}, body

    def _refuse(self, status, reason):
        self.refusals[reason] += 1
        return status, {}, f"Auth failed: {reason}".encode()


def point_at(address, home, patch):
    """Make `datasets` and huggingface_hub use the stand-in at `address`, logged in through a token file in `home`."""
    import datasets
    from huggingface_hub import HfFileSystem, constants

    home = Path(home)
    home.mkdir(exist_ok=True)
    (home / "token").write_text(TOKEN)
    for name, value in {"HF_ENDPOINT": address, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}.items():
        patch.setenv(name, value)  # for spawned workers; this process has read them on import
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"):
        patch.delenv(name, raising=False)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(home / "hub")}
    settings |= {"HF_TOKEN_PATH": str(home / "token"), "HF_STORED_TOKENS_PATH": str(home / "stored_tokens")}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}).items():
        patch.setattr(constants, name, value)
    patch.setattr(datasets.config, "HF_ENDPOINT", address)
    patch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    patch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # it would ask another host
    patch.setattr(datasets.config, "HUB_DATASETS_URL", address + "/datasets/{repo_id}/resolve/{revision}/{path}")
    HfFileSystem.clear_instance_cache()
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1", f"a setting still points at {host}"
        return look_up(host, *arguments, **options)

    patch.setattr(socket, "getaddrinfo", loopback_only)


def hashes(file):
    """The size, and what stands for the git blob id, the SHA-256 and the Xet hash."""
    status = file.stat()
    return _hashes(file, status.st_mtime_ns, status.st_size)


@lru_cache(4096)
def _hashes(file, _, size):
    data = file.read_bytes()
    return size, *(hashlib.new(name, data).hexdigest() for name in ("sha1", "sha256", "blake2s"))


def _json(value, headers=None):
    return 200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode()


def _not_found(commit):
    return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"{}"


_TIME = "2025-01-01T00:00:00.000Z"
_serial = count()
