"""The windows of open compressed files are hints: kept apart from a state's body, and never needed for exactness."""

import base64
import gzip
import json
import random
import re
import shutil
import zlib
from contextlib import suppress
from itertools import islice, product

import pytest
import torch.distributed.checkpoint as dcp
import zstandard
from torchdata.stateful_dataloader.incremental_state import _IncrementalState

import resumable_streams as rs
from resumable_streams.cli import FITS, main
from resumable_streams.loader import wire
from resumable_streams.state import windows
from resumable_streams.state.schema import sealed, window_names
from resumable_streams.state.window_files import WindowFiles
from tests.compat import cases
from tests.support.data import encode, flat, ids, load, text_rows, through_json, write_shards
from tests.support.ranks import results_on_ranks

ROWS, FILES = 300, 4
LACKING = "missing or damaged.*exact, but slow"
SMALL = {"storage.chunks.CHUNK": 4096, "storage.compression.gzip.CHECKPOINT_EVERY": 12_000}


def scale_down(patch):
    for name, value in SMALL.items():
        patch.setattr(f"resumable_streams.{name}", value)


@pytest.fixture(autouse=True)
def many_restarts(monkeypatch):
    scale_down(monkeypatch)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("data"), "jsonl.gz", [ROWS] * FILES, rows=text_rows)


def loader_of(files, workers=0, lanes=FILES, **place):
    return rs.ResumableLoader(rs.resumable(load(files), lanes=lanes, **place), 4, workers, ids)


def loader_at(files, batches, workers=0, **place):
    loader = loader_of(files, workers, **place)
    list(islice(loader, batches))
    return loader


def names_in(folder):
    return {path.stem for path in (folder / "data_windows").iterdir()}


def test_a_state_at_every_step_neither_copies_nor_hashes_nor_sends_a_window_again(files, monkeypatch):
    hashed, real = [], windows.xxhash.xxh3_128_hexdigest
    monkeypatch.setattr(windows, "_names", {})
    monkeypatch.setattr(windows.xxhash, "xxh3_128_hexdigest", lambda data: hashed.append(data) or real(data))
    stream, seen, sent, deltas = rs.resumable(load(files[:1])), {}, [], _IncrementalState(None)
    for _ in stream:
        state = stream.state_dict()
        sent += [each for key, each in deltas.generate_delta(state).items() if key[:1] == ("windows",)]
        assert all(seen.setdefault(name, each) is each for name, each in state.get("windows", {}).items())
        assert len(json.dumps(state["lanes"])) < 1000
    assert len(hashed) == len(seen) == sum(isinstance(each, str) for each in sent) > 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("fault", [None, "missing", "damaged", "no text"])
def test_a_resume_is_exact_with_or_without_the_window(server, tmp_path, encoding, fault):
    text = encode(list(text_rows(ROWS)), "txt").decode()
    (tmp_path / "a.txt.gz").write_bytes(data := gzip.compress(text.encode(encoding)))
    dataset = load(server.urls([tmp_path / "a.txt.gz"]), encoding=encoding)
    rows = iter(stream := rs.resumable(dataset))
    list(islice(rows, ROWS - 20))
    state, rest = through_json(stream.state_dict()), list(rows)
    ((name, window),) = state["windows"].items()
    stream = rs.resumable(dataset)
    if fault:
        state["windows"] = {"missing": {}, "damaged": {name: window[::-1]}, "no text": {name: 7}}[fault]
        with pytest.warns(rs.ResumableWarning, match=LACKING):
            stream.load_state_dict(state)
    else:
        stream.load_state_dict(state)
        assert stream.state_dict() == state
    server.settle()
    server.reset()
    assert list(stream) == rest
    server.settle()
    assert (server.sent >= len(data)) == bool(fault)


def test_a_state_with_windows_in_its_positions_loads(files):
    rest = flat(loader := loader_at(files, 200))
    state = loader_at(files, 200).state_dict()
    attacher = windows.Attacher(state.pop("windows"), None)
    for lane in state["lanes"].values():
        del lane["windows"]
        lane["position"] = windows.with_restarts(lane["position"], attacher.needed)
    (loader := loader_of(files)).load_state_dict(sealed({**state, "version": 1}))
    assert len(loader.state_dict()["windows"]) == FILES and flat(loader) == rest


@pytest.mark.parametrize("lanes", [FILES, 2])
def test_a_rank_reads_only_its_own_windows_also_after_a_change(files, tmp_path, monkeypatch, lanes):
    (first := loader_at(files, 200)).save(tmp_path)
    assert (tmp_path / "data_state.json").stat().st_size < 10_000
    for name, window in first.state_dict()["windows"].items():
        assert (tmp_path / f"data_windows/{name}.bin").read_bytes() == base64.b64decode(window)
    read, real, rest = [], WindowFiles.read, []
    monkeypatch.setattr(WindowFiles, "read", lambda self, name: read.append(name) or real(self, name))
    for rank in range(2):
        (loader := loader_of(files, lanes=lanes, rank=rank, world_size=2)).load(tmp_path, allow={"lanes"})
        state = loader.state_dict()
        assert sorted(read) == sorted(state["windows"]) and len(json.dumps(state["lanes"])) < 5000
        read.clear()
        (loader := loader_of(files, lanes=lanes, rank=rank, world_size=2)).load_state_dict(through_json(state))
        rest += flat(loader)
    assert sorted(rest) == sorted(flat(first))


@pytest.mark.parametrize("lanes", [FILES, 3])
@pytest.mark.parametrize("fault", ["missing", "cut off"])
def test_a_folder_without_its_windows_resumes_exactly(files, tmp_path, capsys, fault, lanes):
    (first := loader_at(files, 200)).save(tmp_path)
    assert main(["verify", str(tmp_path)]) == FITS and "windows" not in capsys.readouterr().out
    if fault == "missing":
        shutil.rmtree(tmp_path / "data_windows")
    else:
        path = min((tmp_path / "data_windows").iterdir())
        path.write_bytes(path.read_bytes()[:-1])
    assert main(["verify", str(tmp_path)]) == FITS and "of 4 windows are missing" in capsys.readouterr().out
    with pytest.warns(rs.ResumableWarning, match="missing or damaged in .*data_windows"):
        (loader := loader_of(files, lanes=lanes)).load(tmp_path, allow={"lanes"})
    assert sorted(flat(loader)) == sorted(flat(first))


@pytest.mark.parametrize("lanes", [FILES, 3])
@pytest.mark.parametrize("batches", [0, 1])
def test_a_save_soon_after_a_load_without_windows_does_not_hide_them(files, tmp_path, lanes, batches):
    (first := loader_at(files, 200)).save(tmp_path / "first")
    shutil.rmtree(tmp_path / "first/data_windows")
    with pytest.warns(rs.ResumableWarning, match=r"for .*\.jsonl\.gz.*exact, but slow"):
        (second := loader_of(files, lanes=lanes)).load(tmp_path / "first", allow={"lanes"})
    rows = flat(islice(second, batches))
    second.save(tmp_path / "second")
    with pytest.warns(rs.ResumableWarning, match=LACKING):
        (third := loader_of(files, lanes=lanes)).load(tmp_path / "second")
    assert sorted(rows + flat(third)) == sorted(flat(first))


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_finished_save_removes_superseded_windows_and_mends_damaged_ones(files, tmp_path, world_size):
    loaders = [loader_at(files, 100 // world_size, rank=rank, world_size=world_size) for rank in range(world_size)]
    for loader in loaders:
        loader.save(tmp_path)
    old = names_in(tmp_path)
    (tmp_path / f"data_windows/.{'0' * 32}.bin.1234.tmp").touch()
    for loader in loaders:
        assert old <= names_in(tmp_path)
        list(islice(loader, 150 // world_size))
        loader.save(tmp_path)
    assert names_in(tmp_path) == window_names(rs.merge_states(each.state_dict() for each in loaders)) != old
    for path in (tmp_path / "data_windows").iterdir():
        path.write_bytes(b"damage")
    for loader in loaders:
        loader.save(tmp_path)
    loader_of(files).load(tmp_path / "data_state.json" if world_size == 1 else tmp_path)  # it would warn


def test_windows_that_cannot_be_written_do_not_fail_a_save(files, tmp_path):
    (tmp_path / "data_windows").touch()
    with pytest.warns(rs.ResumableWarning, match="Could not write to .*data_windows"):
        loader_at(files, 200).save(tmp_path, extra={"step": 200})
    with pytest.warns(rs.ResumableWarning, match=LACKING):
        assert loader_of(files).load(tmp_path) == {"step": 200}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_no_window_goes_from_rank_to_rank(files, tmp_path):
    def run(rank):
        scale_down(patch := pytest.MonkeyPatch())
        loader, sizes, real = loader_at(files, 50), [], wire.dumps
        loader.save(tmp_path / f"node{rank}")
        list(islice(loader, 70))
        patch.setattr(wire, "dumps", lambda value: sizes.append(len(real(value))) or real(value))
        loader.save(tmp_path / "saved")
        loader.save(tmp_path / f"node{rank}")
        patch.setattr("resumable_streams.loader.loader._MOST_GATHERED", 1000)
        state = loader.gather_state()
        dcp.save({"data": rs.CheckpointEntry(loader, windows=tmp_path / "dcp")}, checkpoint_id=tmp_path / "dcp")
        assert max(sizes) < 5000 and names_in(tmp_path / f"node{rank}") == set(loader.state_dict()["windows"])
        patch.undo()
        scale_down(patch)
        assert set(loader.gather_state()["windows"]) == window_names(state)  # few enough to be gathered
        return state, flat(loader)

    (state, rest), (same, other_rest) = results_on_ranks(2, run, 60)
    assert state == same and names_in(tmp_path / "saved") == names_in(tmp_path / "dcp") == window_names(state)
    loaders = [loader_of(files) for _ in range(3)]
    loaders[0].load(tmp_path / "saved")
    dcp.load({"data": rs.CheckpointEntry(loaders[1], windows=tmp_path / "dcp")}, checkpoint_id=tmp_path / "dcp")
    with pytest.warns(rs.ResumableWarning, match=f"{LACKING}.*windows="):
        loaders[2].load_state_dict(state)
    assert [sorted(flat(loader)) for loader in loaders] == [sorted(rest + other_rest)] * 3


def test_a_worker_sends_each_window_once(files, monkeypatch):
    received, real = [], wire.loads
    monkeypatch.setattr(wire, "loads", lambda data: received.append(bytes(data)) or real(data))
    with loader_of(files, workers=2) as loader:
        states = [loader.state_dict() for _ in loader]
    seen = {name: window for state in states for name, window in state.get("windows", {}).items()}
    messages = b"".join(received)
    assert len(seen) > 2 * FILES and {messages.count(window.encode()) for window in seen.values()} == {1}
    assert states[200] == loader_at(files, 201).state_dict()


def decodings(data):
    """The bytes as they are, and as anyone could unpack them or a part of them."""
    parts = [data, *(base64.b64decode(text) for text in re.findall(rb'"([A-Za-z0-9+/]{64,}={0,2})"', data))]
    yield from parts
    for part, start in product(parts, (0, 16, 88, 104)):
        for unpack in (zlib.decompressobj(), zlib.decompressobj(-15), zstandard.ZstdDecompressor().decompressobj()):
            with suppress(zlib.error, zstandard.ZstdError):
                yield unpack.decompress(part[start:])


def leaks(saved, corpus):
    runs = {corpus[at : at + 16] for at in range(0, len(corpus) - 16, 16)}  # any run of 32 bytes holds one of these
    found = (data for each in saved for data in decodings(each))
    return sum(data[at : at + 16] in runs for data in found for at in range(len(data) - 16))


@pytest.mark.parametrize("kind", ["jsonl.gz", "jsonl.zst", "csv.gz", "tar.gz"])
def test_a_checkpoint_holds_no_run_of_the_corpus(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("resumable_streams.storage.compression.zstd.decoder.CHECKPOINT_EVERY", 40_000)
    monkeypatch.setattr("resumable_streams.storage.compression.zstd.decoder.SMALL_FILE", 0)
    rng = random.Random(0)
    words = [rng.randbytes(6).hex() for _ in range(3000)]
    rows = [{"id": row, "text": " ".join(rng.choices(words, k=100))} for row in range(400)]
    data = encode(rows, kind)
    if kind.endswith("zst"):
        small_window = zstandard.ZstdCompressionParameters.from_level(3, window_log=15, write_checksum=True)
        data = zstandard.ZstdCompressor(compression_params=small_window).compress(encode(rows, "jsonl"))
    (path := tmp_path / f"a.{kind}").write_bytes(data)
    loader, corpus = loader_at([path], 90, lanes=1), "".join(row["text"] for row in rows).encode()
    loader.save(tmp_path / "saved")
    saved = [file.read_bytes() for file in (tmp_path / "saved").rglob("*.*")]
    assert len(saved) == 2 and leaks([*saved, json.dumps(loader.state_dict()).encode()], corpus) == 0
    assert leaks([zlib.compress(corpus[:99])], corpus) > 0
    (resumed := loader_of([path], lanes=1)).load(tmp_path / "saved")
    assert flat(resumed) == list(range(360, 400))


@pytest.mark.parametrize("name", cases.WITH_WINDOWS)
def test_a_load_seals_the_plain_windows_of_format_2(name):
    stream, saved = cases.STREAMS[name].make(), json.loads((cases.CORPUS.parent / "v2/streams.json").read_text())
    packed = [path.read_bytes() for path in sorted((cases.CORPUS / "windows").iterdir())]
    corpus = gzip.decompress(packed[0]) + zstandard.ZstdDecompressor().decompressobj().decompress(packed[1])
    stream.load_state_dict(state := saved[name]["state"])
    assert leaks([json.dumps(state).encode()], corpus) > 0
    assert stream.state_dict()["windows"] and leaks([json.dumps(stream.state_dict()).encode()], corpus) == 0
