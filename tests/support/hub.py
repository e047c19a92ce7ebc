"""A stand-in for the Hub with a private dataset, paged listings and redirects to a CDN; and a faulty way to S3."""

import hashlib
import http.client
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

from .server import FileServer

TOKEN = "hf_secretstandintoken"
REPO = "team/corpus"
PAGE = 400


class Hub(FileServer):
    """Each folder of `root` named by 40 hex digits is a commit. `head` is the one that "main" means."""

    def __init__(self, root, cdn, head):
        super().__init__(root)
        self.cdn, self.head = cdn, head

    def answer(self, request):
        url = urlsplit(request.path)
        path, query = unquote(url.path), parse_qs(url.query)
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b"{}"
        match = re.fullmatch(rf"(?:/api)?/datasets/{REPO}(?:/(\w[\w-]*)/([^/]+)/?(.*))?", path)
        if not match:
            return 404, {}, b"{}"
        action, revision, inner = match[1], match[2], match[3] or ""
        commit = self.head if revision in (None, "main") else revision
        folder = self.root / commit
        if action in (None, "revision"):
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            return self._json({"id": REPO, "sha": commit, "private": True, "siblings": files})
        if action == "paths-info":
            asked = parse_qs(request.body.decode()).get("paths") or json.loads(request.body)["paths"]
            return self._json([self._entry(folder, folder / each) for each in asked if (folder / each).exists()])
        if not (folder / inner).exists():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"{}"
        if action == "tree":
            recursive = query.get("recursive", ["false"])[0].lower() == "true"
            entries = sorted((folder / inner).rglob("*") if recursive else (folder / inner).iterdir())
            start, headers = int(query.get("cursor", [0])[0]), {}
            if start + PAGE < len(entries):
                headers["Link"] = f'<{self.address}{url.path}?recursive={recursive}&cursor={start + PAGE}>; rel="next"'
            return self._json([self._entry(folder, entry) for entry in entries[start : start + PAGE]], headers)
        return (
            302,
            {"Location": f"{self.cdn.address}/{commit}/{quote(inner)}?signature=secret", "X-Repo-Commit": commit},
            b"",
        )

    def _entry(self, folder, path):
        digest = hashlib.sha1(path.read_bytes() if path.is_file() else b"").hexdigest()
        kind = {"type": "file", "size": path.stat().st_size} if path.is_file() else {"type": "directory"}
        return {"path": str(path.relative_to(folder)), "oid": digest, **kind}

    def _json(self, value, headers=None):
        return 200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode()


class Cdn(FileServer):
    def answer(self, request):
        return (400, {}, b"") if "Authorization" in request.headers else super().answer(request)


class Proxy(FileServer):
    """Passes requests on to another loopback server, with this one's faults."""

    def __init__(self, port):
        super().__init__(".")
        self.port = port

    def answer(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(request.command, request.path, request.body, dict(request.headers))
        reply = connection.getresponse()
        passed = {
            name.title(): value
            for name, value in reply.getheaders()
            if name.lower() not in ("connection", "date", "server")
        }
        return reply.status, passed, reply.read()
