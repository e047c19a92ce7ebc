"""Restarts inside a gzip member, against zlib."""

import json
import random
import zlib

import pytest

from resumable_streams.storage.compression import deflate, gzip
from resumable_streams.storage.file import File
from resumable_streams.storage.settings import Shard, Store
from resumable_streams.storage.stream import ByteStream
from tests.support.data import text_rows


def content(rng):
    """Text, with stretches that deflate stores and stretches that it shrinks a thousandfold."""
    parts = [row["text"].encode() for row in text_rows(40, 30_000, rng.randrange(1000))]
    parts += [rng.randbytes(rng.randrange(90_000)) for _ in range(2)] + [bytes(rng.randrange(2_000_000))]
    rng.shuffle(parts)
    return b"".join(parts)


@pytest.mark.parametrize("engine", ["default", "zlib"])
@pytest.mark.parametrize("level", [*range(10), "fixed", "flushed", "isal"])
def test_every_checkpoint_restarts(tmp_path, monkeypatch, small_reads, level, engine):
    small_reads(1 << 15)
    monkeypatch.setattr(gzip, "CHECKPOINT_EVERY", 30_000)
    if engine == "zlib":
        monkeypatch.setattr(deflate, "engine", zlib)
    data = content(random.Random(str(level)))
    library = pytest.importorskip("isal.isal_zlib") if level == "isal" else zlib
    strategy = {"strategy": zlib.Z_FIXED} if level == "fixed" else {}
    packer = library.compressobj(level if isinstance(level, int) else 2, wbits=31, **strategy)
    flush = (lambda: packer.flush(zlib.Z_SYNC_FLUSH)) if level == "flushed" else bytes
    packed = b"".join(packer.compress(data[at : at + 50_000]) + flush() for at in range(0, len(data), 50_000))
    (path := tmp_path / "a.gz").write_bytes(packed := packed + packer.flush())
    assert zlib.decompress(packed, 31) == data

    def opened(anchor):
        return ByteStream(File(Shard("a.gz", len(packed), str(path)), Store()), anchor, len(packed))

    stream, anchors = opened({"offset": 0, "codec": "gzip"}), {}
    while part := stream.more():
        assert part == data[stream.offset - len(part) : stream.offset]
        anchor = stream.anchor(stream.offset - 1)
        anchors.setdefault(anchor["restart"]["raw"], anchor)
    assert len(anchors) == 1 if level in (0, "fixed") else len(anchors) >= 3
    for anchor in anchors.values():
        assert opened(json.loads(json.dumps(anchor))).read(len(data) + 1) == data[anchor["offset"] :]
