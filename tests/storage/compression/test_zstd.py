"""Restarts inside a zstd frame, against the stock decoder."""

import base64
import json
import random
from functools import cache
from itertools import islice, product

import pytest
import zstandard
from datasets import Features, Value

import resumable_streams as rs
from resumable_streams.errors import BadDataError, DataChangedError, ResumableWarning
from resumable_streams.storage.compression import gzip
from resumable_streams.storage.compression.zstd import checksum, restart
from resumable_streams.storage.compression.zstd import decoder as zstd
from resumable_streams.storage.file import File
from resumable_streams.storage.settings import Shard, Store
from resumable_streams.storage.stream import ByteStream
from tests.support.data import compress, encode, ids, load, text_rows, through_json

EVERY = 40_000


@pytest.fixture
def often(monkeypatch, small_reads):
    """Checkpoints in small files."""
    small_reads(1 << 13)
    monkeypatch.setattr(zstd, "CHECKPOINT_EVERY", EVERY)
    monkeypatch.setattr(zstd, "SMALL_FILE", 0)
    monkeypatch.setattr(restart, "_MOST_BLOCKS", 60)


@cache
def content(kind, size=500_000):
    rng = random.Random(kind)
    if kind == "text":
        return encode(list(text_rows(size // 500, 500)), "jsonl")
    if kind == "fixed":  # one offset serves for many blocks, so a short primer leaves the others as they were
        keys = (base64.b64encode(rng.randbytes(30)) for _ in range(size // 90))
        return b"".join(b'{"key": "%s", "kind": "a record of fixed width"}\n' % key for key in keys)
    if kind == "incompressible":
        return rng.randbytes(size)
    parts = [content(other)[at : at + 70_000] for other in ("text", "fixed", "incompressible") for at in (0, 70_000)]
    parts += [bytes(300_000), *parts[::2]]
    rng.shuffle(parts)
    return b"".join(parts)


def pack(data, level=3, block=20_000, sized=True, **options):
    options = {"window_log": 17, "write_checksum": True, **options}
    parameters = zstandard.ZstdCompressionParameters.from_level(level, source_size=len(data), **options)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj(len(data) if sized else -1)
    parts = (
        packer.compress(data[at : at + block]) + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for at in range(0, len(data), block)
    )
    return b"".join(parts) + packer.flush()


@pytest.fixture
def opened(tmp_path):
    def write(packed, codec="zstd", encoding=None):
        (path := tmp_path / "data").write_bytes(packed)
        shard = Shard("data", len(packed), str(path))
        start = {"offset": 0, "codec": codec}
        return lambda anchor=start: ByteStream(File(shard, Store()), anchor, len(packed), encoding)

    return write


def read_all(stream):
    """The bytes, the first anchor of each restart, and whether damage ended them."""
    parts, anchors = [], {}
    try:
        while part := stream.more():
            parts.append(part)
            anchor = stream.anchor(stream.offset - 1)
            anchors.setdefault(anchor["restart"]["out"], anchor)
    except BadDataError:
        return b"".join(parts), list(anchors.values()), True
    return b"".join(parts), list(anchors.values()), False


def check_every_restart(open_at, data, fewest):
    whole, anchors, damaged = read_all(open_at())
    assert whole == data and not damaged and len(anchors) >= fewest
    for anchor in anchors:
        rest, _, damaged = read_all(open_at(through_json(anchor)))
        assert rest == data[anchor["offset"] :] and not damaged
    # A restarted decoder takes checkpoints too.
    for anchor in read_all(open_at(anchors[min(1, len(anchors) - 1)]))[1][1:3]:
        assert open_at(anchor).read(len(data)) == data[anchor["offset"] :]
    return anchors


@pytest.mark.parametrize(
    ("level", "kind"), [*product(range(1, 20), ["text", "fixed", "incompressible"]), *product([1, 7, 16], ["mixed"])]
)
def test_every_checkpoint_restarts(often, opened, level, kind):
    rng, data = random.Random(f"{level} {kind}"), content(kind)
    options = {"block": rng.choice([3000, 20_000, 1 << 20]), "window_log": rng.choice([12, 16, 17])}
    packed = pack(data, level, sized=rng.random() < 0.5, write_checksum=rng.random() < 0.5, **options)
    check_every_restart(opened(packed), zstandard.ZstdDecompressor().decompressobj().decompress(packed), 3)


@pytest.mark.parametrize("window_log", [21, 23])
def test_long_windows(often, opened, monkeypatch, window_log):
    monkeypatch.setattr(zstd, "CHECKPOINT_EVERY", 200_000)
    far = content("mixed") + bytes((1 << window_log) - len(content("mixed")) - 1000)
    data = far + content("mixed")[:300_000] + content("text") + content("fixed") + content("mixed")[300_000:]
    check_every_restart(opened(pack(data, block=1 << 30, window_log=window_log, enable_ldm=True)), data, 3)


@pytest.mark.parametrize("offsets", [(90, 180, 270), (5, 33, 34), (35, 7, 100_000)])
def test_offsets_that_never_settle(often, opened, monkeypatch, offsets):
    """Each stretch of 20 blocks uses one offset, and leaves the other two for later ones."""
    rng = random.Random(0)
    data = bytearray(rng.randbytes(max(offsets)))
    for offset in offsets * 4:
        for _ in range(570):
            data += rng.randbytes(20)
            data += (data[-offset:][:50] * 50)[:50]
    read_out, offsets_after = [], restart._offsets_after

    def recorded(*arguments):
        read_out.append(offsets_after(*arguments))
        return read_out[-1]

    monkeypatch.setattr(restart, "_offsets_after", recorded)
    packed = pack(bytes(data), 3, block=2000)
    check_every_restart(opened(packed), data, (len(packed) - max(offsets)) // (EVERY + 10_000))
    assert read_out and None not in read_out


def test_frames_of_every_kind(often, opened):
    skippable = b"\x50\x2a\x4d\x18" + (30).to_bytes(4, "little") + bytes(30)
    parts = [content("text"), b"short", b"", content("fixed")]
    packed = skippable + pack(parts[0]) + pack(parts[1]) + skippable + pack(parts[2]) + pack(parts[3], sized=False)
    check_every_restart(opened(packed), b"".join(parts), 7)


def test_a_frame_with_a_dictionary_is_refused(often, opened):
    dictionary = zstandard.train_dictionary(2000, content("text").splitlines()[:200])
    with pytest.raises(BadDataError, match=r"(?i)dictionary"):
        opened(zstandard.ZstdCompressor(dict_data=dictionary).compress(content("text")))().more()


def test_text_in_another_encoding(often, opened):
    data = content("text")
    check_every_restart(opened(pack(data.decode().encode("utf-16")), encoding="utf-16"), data, 3)


def test_small_files_have_no_checkpoints(opened, monkeypatch):
    monkeypatch.setattr(zstd, "CHECKPOINT_EVERY", EVERY)
    assert len(read_all(opened(pack(content("incompressible")))())[1]) == 1


def test_a_window_that_is_too_large_gives_a_warning(often, opened, monkeypatch):
    monkeypatch.setattr(zstd, "LONGEST_GAP", 100_000)
    with pytest.warns(ResumableWarning, match="window is larger than 8 MiB"):
        data, anchors, _ = read_all(opened(pack(content("text"), sized=False, window_log=27))())
    assert data == content("text") and len(anchors) == 1


def test_a_window_is_made_once(often, opened):
    stream, windows = opened(pack(content("text")))(), []
    while stream.more():
        windows.append(stream.anchor(stream.offset)["restart"].get("window"))
    assert 3 <= len(set(windows)) == len(set(map(id, windows))) < len(windows)


def test_progress_is_the_same_after_a_restart(often, opened):
    def places(stream):
        found = {}
        while stream.more():
            found[stream.offset] = stream.consumed
        return found

    open_at = opened(packed := pack(content("text")))
    unbroken, resumed = places(open_at()), places(open_at(read_all(open_at())[1][2]))
    assert resumed.keys() <= unbroken.keys()
    assert all(abs(unbroken[offset] - consumed) <= 4 for offset, consumed in resumed.items())
    assert all(abs(offset / max(unbroken) - consumed / len(packed)) < 0.06 for offset, consumed in unbroken.items())


@pytest.mark.parametrize("seed", range(24))
def test_a_restart_loses_the_same_bytes_at_damage(often, opened, seed):
    rng = random.Random(seed)
    packed = bytearray(pack(content("text"), write_checksum=seed % 4 == 0))
    at = rng.randrange(len(packed) * 2 // 3, len(packed))
    if seed % 4 == 0:
        del packed[rng.choice([at, -1, -4, -5]) :]
    else:
        packed[at : at + 20] = rng.randbytes(rng.choice([1, 20]))
    open_at = opened(bytes(packed))
    data, anchors, damaged = read_all(open_at())
    assert len(anchors) > 1 and (damaged or seed % 4)
    for anchor in anchors:
        assert read_all(open_at(anchor))[::2] == (data[anchor["offset"] :], damaged)


def test_a_wrong_checksum_comes_after_all_rows(often, tmp_path):
    packed = pack(content("text"))
    (path := tmp_path / "a.jsonl.zst").write_bytes(packed[:-1] + bytes([packed[-1] ^ 1]))
    dataset = load(path, features=Features(id=Value("int64"), text=Value("string")))
    reading = iter(stream := rs.resumable(dataset))
    rows, state = list(islice(reading, 900)), stream.state_dict()
    with pytest.raises(BadDataError, match="checksum"):
        rows.extend(reading)
    assert ids(rows) == list(range(1000))
    stream = rs.resumable(dataset)
    stream.load_state_dict(state)
    found = []
    with pytest.raises(BadDataError, match="checksum"):
        found.extend(stream)
    assert found == rows[900:]


@pytest.mark.parametrize("has_saved_hash", [True, False])
def test_a_right_checksum_passes_after_resumes_and_needs_the_frames_head_only_without_a_saved_hash(
    often, server, monkeypatch, has_saved_hash
):
    if not has_saved_hash:
        monkeypatch.setattr(checksum, "_library", lambda: None)
    elif not checksum.RunningHash.of():
        pytest.skip("this build of xxhash hides its C functions")
    (path := server.root / "a.jsonl.zst").write_bytes(pack(content("text")))
    dataset = load(server.urls([path]), features=Features(id=Value("int64"), text=Value("string")))
    found, state = [], None
    for count in (500, 400, None):
        stream = rs.resumable(dataset)
        if state:
            stream.load_state_dict(state)
        server.settle(), server.reset()
        found += ids(islice(stream, count))
        state = through_json(stream.state_dict())
    assert found == list(range(1000)) and (server.settle() < path.stat().st_size / 2) == has_saved_hash


@pytest.mark.parametrize("encoding", [None, "utf-16"])
@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_an_anchor_without_its_window_reads_from_the_start(often, opened, monkeypatch, codec, encoding):
    monkeypatch.setattr(gzip, "CHECKPOINT_EVERY", 30_000)
    data = content("text")
    stored = data.decode().encode(encoding or "utf-8")
    open_at = opened(pack(stored) if codec == "zstd" else compress(stored, "gz"), codec, encoding)
    anchor = read_all(open_at())[1][-1]
    assert "window" in json.dumps(anchor)
    rest, later, damaged = read_all(open_at({**anchor, "restart": {"raw": 0, "out": 0}}))
    assert rest == data[anchor["offset"] :] and not damaged
    assert later[0]["restart"] == anchor["restart"]


@pytest.mark.parametrize("encoding", [None, "utf-16"])
@pytest.mark.parametrize("fault", ["cut", "swapped"])
def test_a_wrong_window_gives_the_right_bytes_and_a_warning(often, opened, fault, encoding):
    data = content("text")
    open_at = opened(pack(data.decode().encode(encoding or "utf-8")), encoding=encoding)
    anchors = through_json(read_all(open_at())[1])
    other, restart = (anchor["restart"].get("inner", anchor["restart"]) for anchor in anchors[1:3])
    restart["window"] = restart["window"][:1001] if fault == "cut" else other["window"]
    with pytest.warns(ResumableWarning, match="decoded from its start"):
        rest, later, _ = read_all(open_at(anchors[2]))
    assert rest == data[anchors[2]["offset"] :]
    assert open_at(later[0]).read(len(data)) == data[later[0]["offset"] :]


def test_other_first_bytes_mean_that_the_file_changed(often, opened):
    open_at = opened(pack(content("text")))
    anchor = read_all(open_at())[1][2]
    anchor["restart"]["first"][2] = "0" * 16
    with pytest.warns(ResumableWarning), pytest.raises(DataChangedError, match="other content"):
        open_at(anchor).more()


def test_a_resume_anywhere_fetches_at_most_12_mb(tmp_path, server):
    rng = random.Random(0)
    rows = [{"id": number, "text": base64.b64encode(rng.randbytes(15_000)).decode()} for number in range(1700)]
    (path := tmp_path / "a.jsonl.zst").write_bytes(encode(rows, "jsonl.zst"))
    assert path.stat().st_size > 25e6
    dataset = load(server.urls([path]))
    stream = rs.resumable(load(path))
    states = {row["id"] + 1: stream.state_dict() for row in stream if row["id"] in (484, 975, 1530)}
    for row, state in states.items():
        stream = rs.resumable(dataset)
        server.settle(), server.reset()
        stream.load_state_dict(through_json(state))
        reading = iter(stream)
        assert next(reading) == rows[row]
        assert server.settle() <= 12e6 and len(server.requests) <= 5
        reading.close()


@pytest.mark.parametrize("lanes", [2, 3])
def test_a_shuffle_resumes_and_changes_lanes_from_checkpoints(often, tmp_path, server, lanes):
    paths = [tmp_path / f"{number}.jsonl.zst" for number in range(6)]
    for number, path in enumerate(paths):
        path.write_bytes(pack(encode(list(text_rows(1000, 1000, 1000 * number)), "jsonl")))
    dataset = load(server.urls(paths)).shuffle(seed=0, buffer_size=50)
    stream = rs.resumable(dataset, lanes=2)
    reading = iter(stream)
    before, state, after = ids(islice(reading, 5400)), through_json(stream.state_dict()), ids(reading)
    stream = rs.resumable(dataset, lanes=lanes)
    server.settle(), server.reset()
    stream.load_state_dict(state, allow={"lanes"} if lanes != 2 else set())
    rest = ids(stream)
    assert rest == after if lanes == 2 else sorted(before + rest) == list(range(6000))
    assert server.settle() < 0.4 * sum(path.stat().st_size for path in paths)
