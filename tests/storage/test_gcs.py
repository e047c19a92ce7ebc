"""The real gcsfs against a stand-in for the JSON API of Google Cloud Storage."""

import base64
import gzip
import json
import zlib
from itertools import count, islice
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import resumable_streams as rs
from resumable_streams.storage.listing import measure
from resumable_streams.storage.settings import Store
from tests.support.data import encode, ids, load, text_rows, write_shards
from tests.support.server import FileServer

QUICK = rs.Retry(patience=20, first_delay=0.005, stall=0.5)


class Gcs(FileServer):
    """One bucket without folders. Every reply has a new ETag, as if the object's metadata kept changing."""

    def __init__(self, root):
        super().__init__(root)
        self.options = {"token": "anon", "endpoint_url": self.address}
        self.stored_with_gzip, self.refusal, self._etags = False, None, count()

    def answer(self, request):
        url = urlsplit(request.path)
        file = self.root / unquote(url.path.partition("/b/bucket/o")[2]).lstrip("/")
        if self.refusal:
            return self.refusal, {}, json.dumps({"error": {"code": self.refusal, "message": "No access"}}).encode()
        if file == self.root:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            items = [self._object(each) for each in sorted(self.root.iterdir()) if each.name.startswith(prefix)]
            return 200, {}, json.dumps({"kind": "storage#objects", "items": items}).encode()
        if not file.exists():
            return 404, {}, b"{}"
        if not url.path.startswith("/download/"):
            return 200, {}, json.dumps(self._object(file)).encode()
        identity = {"ETag": next(self._etags), "x-goog-generation": file.stat().st_mtime_ns}
        if self.stored_with_gzip and "gzip" not in request.headers.get("Accept-Encoding", ""):
            return 200, identity, gzip.decompress(file.read_bytes())
        status, headers, body = self.file_reply(request, file)
        return status, headers | identity | ({"Content-Encoding": "gzip"} if self.stored_with_gzip else {}), body

    def _object(self, file):
        status, checksum = file.stat(), base64.b64encode(zlib.crc32(file.read_bytes()).to_bytes(4, "big")).decode()
        versions = {"generation": str(status.st_mtime_ns), "etag": str(next(self._etags)), "crc32c": checksum}
        return {"kind": "storage#object", "bucket": "bucket", "name": file.name, "size": str(status.st_size)} | versions

    def load(self, pattern):
        return load(f"gs://bucket/{pattern}", storage_options=self.options)


@pytest.fixture
def gcs(tmp_path):
    gcsfs = pytest.importorskip("gcsfs")
    assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem
    with Gcs(tmp_path) as running:
        yield running


def test_a_range_takes_one_request_and_faults_are_retried(gcs):
    paths = write_shards(gcs.root, "parquet", [600, 600], rows=text_rows, group=100)
    stream = rs.resumable(gcs.load("*.parquet"), retry=QUICK)
    gcs.reset(), gcs.fail_every(3)
    assert list(stream) == list(load(paths))
    assert gcs.faults and all(path.startswith("/download/") and wanted for _, path, wanted in gcs.requests)


def test_a_new_generation_is_refused_while_open_and_other_content_on_load(gcs):
    (path,) = map(Path, write_shards(gcs.root, "txt", [2000], rows=text_rows))
    dataset, data = gcs.load("*.txt"), path.read_bytes()
    stream = rs.resumable(dataset)
    rows = iter(stream)
    next(rows)
    state = stream.state_dict()
    path.write_bytes(data[:-2] + b"!\n")
    with pytest.raises(rs.DataChangedError, match="was replaced while it was being read"):
        list(rows)
    with pytest.raises(rs.DataChangedError, match=r"part-000\.txt has the size it had"):
        rs.resumable(dataset).load_state_dict(state)
    path.write_bytes(data)
    resumed = rs.resumable(dataset)
    resumed.load_state_dict(state)
    assert len(list(resumed)) == 1999


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_fails_at_once(gcs, status):
    write_shards(gcs.root, "txt", [3])
    stream = rs.resumable(gcs.load("*.txt"))
    gcs.refusal = status
    for call in (lambda: list(stream), lambda: measure(["gs://bucket/part-000.txt"], Store({"gs": gcs.options}))):
        gcs.reset()
        with pytest.raises(rs.StorageError, match=r"cannot be read .*Check the file's permissions"):
            call()
        assert len(gcs.requests) == 1


def test_an_object_stored_with_gzip_is_read_as_it_is_stored(gcs):
    (gcs.root / "a.jsonl.gz").write_bytes(encode(list(text_rows(1000)), "jsonl.gz"))
    dataset = gcs.load("*.jsonl.gz")
    gcs.stored_with_gzip = True
    assert ids(islice(rs.resumable(dataset), 2000)) == list(range(1000))


def test_a_cached_object_takes_no_request(gcs, tmp_path_factory):
    paths = write_shards(gcs.root, "parquet", [600, 600], rows=text_rows, group=100)
    stream = rs.resumable(gcs.load("*.parquet"), cache=rs.Cache(tmp_path_factory.mktemp("cache"), max_bytes=1e8))
    list(stream), gcs.reset()
    assert list(stream) == list(load(paths)) and not gcs.requests
