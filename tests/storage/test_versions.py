"""A file whose times change while it is open is read on. One whose bytes change is refused."""

import os
import posixpath
import time
from itertools import count
from pathlib import Path

import fsspec
import pytest
from fsspec import AbstractFileSystem

import resumable_streams as rs
from resumable_streams.storage.file import File
from resumable_streams.storage.listing import list_shards
from resumable_streams.storage.settings import Store
from tests.support.data import load, text_rows, write_shards


def started(server, kind, remote):
    """A file of several reads, and its rows after the first."""
    (path,) = write_shards(server.root, kind, [2500], rows=text_rows, group=100, compression="none")
    rows = iter(rs.resumable(load(server.urls([path]) if remote else [path])))
    next(rows), time.sleep(0.02)
    return Path(path), rows


def set_time(path):
    os.utime(path, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns + 10**10))


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("touch", [Path.touch, set_time, lambda path: path.chmod(0o400)], ids=["touch", "set", "chmod"])
def test_a_touched_file_is_read_to_its_end(server, touch, kind, remote):
    path, rows = started(server, kind, remote)
    found = []
    for row in rows:
        if row["id"] % 800 == 1:
            touch(path)
        found.append(row)
    assert found == list(text_rows(2500))[1:]


def overwrite(path, change):
    with path.open("r+b") as file:
        data = change(file.read())
        file.seek(0), file.write(data)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("then_touched", [False, True])
def test_an_edit_in_place_that_moves_rows_is_refused(server, remote, then_touched):
    path, rows = started(server, "jsonl", remote)
    overwrite(path, lambda data: b"".join((lines := data.splitlines(True))[1:] + lines[:1]))
    if then_touched:
        path.touch()
    with pytest.raises(rs.DataChangedError, match=r"part-000\.jsonl was replaced"):
        list(rows)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_local_edit_in_bytes_that_are_still_unread_is_refused(server, in_place):
    path, rows = started(server, "jsonl", remote=False)
    if in_place:
        overwrite(path, lambda data: data[:-4] + b'!"}\n')
    else:
        (new := path.with_name("new")).write_bytes(path.read_bytes()[:-4] + b'!"}\n')
        new.replace(path)
    with pytest.raises(rs.DataChangedError, match=r"part-000\.jsonl was replaced"):
        list(rows)


def open_file(url):
    return File(list_shards([url], Store())[1][0], Store())


@pytest.mark.parametrize("same_bytes", [True, False])
def test_mirrors_behind_one_address_may_differ_in_their_times_but_not_in_their_bytes(server, same_bytes):
    data = os.urandom(10_000)
    for mirror, content in enumerate([data, data if same_bytes else data[::-1]]):
        (server.root / str(mirror)).write_bytes(content)
        os.utime(server.root / str(mirror), (mirror, mirror))
    turns = count()
    server.answer = lambda request: server.file_reply(request, server.root / str(next(turns) % 2))
    file = open_file(f"{server.address}/a")
    parts = (file.read(at, at + 100) for at in range(0, 10_000, 100))
    if same_bytes:
        assert b"".join(parts) == data and len(server.requests) <= 105
    else:
        with pytest.raises(rs.DataChangedError, match="was replaced"):
            list(parts)


class LikeAdlfs(AbstractFileSystem):
    """Answers `info` from a cached listing of the parent, and drops only the exact key that it is given."""

    protocol, root_marker = "likeadlfs", "/"

    def ls(self, path, detail=True):
        path = self._strip_protocol(path)
        if path not in self.dircache:
            self.dircache[path] = [self._details(file) for file in Path(path).iterdir()]
        return self.dircache[path]

    def info(self, path):
        path = self._strip_protocol(path)
        cached = [each for each in self.dircache.get(posixpath.dirname(path), []) if each["name"] == path]
        return cached[0] if cached else self._details(Path(path))

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None)

    def cat_file(self, path, start, end):
        return Path(self._strip_protocol(path)).read_bytes()[start:end]

    def _details(self, file):
        return {"name": str(file), "type": "file", "size": file.stat().st_size, "etag": str(file.stat().st_mtime_ns)}


def test_a_filesystem_that_keeps_its_listing_does_not_hide_a_change(tmp_path):
    fsspec.register_implementation("likeadlfs", LikeAdlfs, clobber=True)
    (path := tmp_path / "a").write_bytes(b"0123456789")
    open_file(f"likeadlfs://{path}")
    path.write_bytes(b"abcdefghijkl")
    file = open_file(f"likeadlfs://{path}")
    assert file.size == 12 and file.read(0, 4) == b"abcd"
    set_time(path)
    assert file.read(4, 8) == b"efgh"
    path.write_bytes(b"ABCDEFGHIJKL")
    with pytest.raises(rs.DataChangedError, match="was replaced"):
        file.read(8, 12)
