"""The real huggingface_hub and `datasets` against the stand-in Hub."""

import json
import logging
import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import xxhash
from huggingface_hub import HfFileSystem
from huggingface_hub.utils import _http
from huggingface_hub.utils._http import default_client_factory

import resumable_streams as rs
from resumable_streams.storage.file import File
from resumable_streams.storage.listing import list_shards, measure
from resumable_streams.storage.settings import Store
from tests.support.data import batch_ids, encode, ids, load, make_rows, text_rows, write_shards
from tests.support.hub import BUCKET, COMMIT, REPO, TOKEN, hashes
from tests.support.marks import quick_first
from tests.support.server import FileServer

QUICK = rs.Retry(patience=30, first_delay=0.005, max_delay=0.2, stall=0.5)
LATER = "b" * 40
AT_COMMIT, ON_BRANCH, IN_BUCKET = f"hf://datasets/{REPO}@{COMMIT}", f"hf://datasets/{REPO}", f"hf://buckets/{BUCKET}"
BYTES = bytes(range(256)) * 40
needs_buckets = pytest.mark.skipif(
    not hasattr(huggingface_hub, "bucket_info"), reason="this huggingface_hub has no buckets"
)


def upload(hub, kind, sizes, **options):
    return write_shards(hub.root / COMMIT / "data", kind, sizes, prefix="train", **options)


def from_hub(**options):
    return datasets.load_dataset(REPO, split="train", streaming=True, **options)


def put(hub, name, data=BYTES, folder=COMMIT):
    (hub.root / folder).mkdir(parents=True, exist_ok=True)
    (hub.root / folder / name).write_bytes(data)


def open_file(url, retry=QUICK, **options):
    store = Store({"hf": options}, retry)
    return File(list_shards([url], store)[1][0], store)


def after(seconds, function):
    threading.Timer(seconds, function).start()


def test_the_stand_in_binds_a_url_to_the_range_that_resolved_it(hub):
    put(hub, "a.bin")
    client, url = huggingface_hub.get_session(), f"{hub.address}/datasets/{REPO}/resolve/main/a.bin"
    headers = {"Authorization": f"Bearer {TOKEN}", "Range": "bytes=0-9"}
    location = client.get(url, headers=headers, follow_redirects=False).headers["Location"]
    assert client.get(location, headers={"Range": "bytes=0-9"}).content == BYTES[:10]
    assert client.get(location, headers={"Range": "bytes=10-19"}).text == "Auth failed: invalid range"
    assert client.get(location.replace("%27", "'")).text == "Auth failed: invalid signature"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "jsonl.zst"])
def test_a_process_resolves_each_file_once_under_a_shuffle(hub, kind, workers):
    paths = upload(hub, kind, [700] * 4, rows=text_rows, group=100)

    def batches(dataset):
        stream = rs.resumable(dataset.shuffle(seed=0, buffer_size=100), lanes=4)
        return batch_ids(rs.ResumableLoader(stream, 50, workers))

    dataset = from_hub()
    hub.reset(), hub.cdn.reset()
    assert batches(dataset) == batches(load(paths))
    assert len(hub.resolves) == 4 and max(hub.resolves.values()) <= max(1, workers)
    assert len(hub.cdn.requests) >= 2 * hub.resolves.total() and not hub.cdn.refusals


def test_threads_and_open_files_share_one_resolve_and_send_the_location_verbatim(hub):
    put(hub, "it's 100% é.bin")
    files = [open_file(f"{AT_COMMIT}/it's 100% é.bin") for _ in range(4)]
    hub.latency = 0.05
    with ThreadPoolExecutor(16) as pool:
        parts = pool.map(lambda i: files[i % 4].read(640 * i, 640 * (i + 1)), range(16))
        assert b"".join(parts) == BYTES
    assert hub.resolves.total() == 1
    assert all("%27" in path and "%7E" in path for _, path, _ in hub.cdn.requests)


def test_a_small_file_that_the_hub_serves_itself_takes_two_resolves(hub):
    hub.largest_in_git = 10_000_000
    paths = upload(hub, "parquet", [700] * 2, rows=text_rows, group=100)
    dataset = from_hub()
    hub.reset()
    assert sorted(rs.resumable(dataset, lanes=3), key=lambda row: row["id"]) == list(load(paths))
    assert list(hub.resolves.values()) == [2, 2] and not hub.cdn.requests


def test_the_cache_of_links_is_bounded_and_an_open_file_keeps_its_own(hub, monkeypatch):
    monkeypatch.setattr("resumable_streams.storage.backends.hub.links._MOST_CACHED_BYTES", 3 << 16)
    for number in range(5):
        put(hub, f"{number}.bin")
    first = open_file(f"{AT_COMMIT}/0.bin")
    first.read(0, 10)
    for number in (1, 2, 3, 4, 4, 1):
        open_file(f"{AT_COMMIT}/{number}.bin").read(0, 10)
    assert first.read(10, 20) == BYTES[10:20]
    assert hub.resolves == {"0.bin": 1, "1.bin": 2, "2.bin": 1, "3.bin": 1, "4.bin": 1}


@pytest.mark.parametrize("announced", [True, False])
def test_reading_outlives_an_expired_url(hub, announced):
    put(hub, "a.bin")
    hub.url_lifetime, hub.cdn.announces_expiry = 1, announced
    file = open_file(f"{AT_COMMIT}/a.bin")
    time.sleep(1.05 - time.time() % 1)  # URLs expire on whole seconds
    assert file.read(0, 10) == BYTES[:10]
    hub.url_lifetime = 3600
    time.sleep(1)
    assert [file.read(at, at + 10) for at in (10, 20)] == [BYTES[10:20], BYTES[20:30]]
    assert hub.resolves.total() == 2 and bool(hub.cdn.refusals) != announced


def test_a_renewal_that_is_rate_limited_does_not_stop_a_link_that_still_works(hub, monkeypatch, caplog):
    monkeypatch.setattr("resumable_streams.storage.retry.jitter.uniform", lambda low, high: 0)  # renew at once
    put(hub, "a.bin")
    file = open_file(f"{AT_COMMIT}/a.bin")
    hub.limit(api=0, resolvers=1, window=300)
    assert b"".join(file.read(at, at + 1024) for at in range(0, len(BYTES), 1024)) == BYTES
    assert hub.rate_limited == 1 and "trying again" not in caplog.text


def test_a_spell_of_403s_from_the_cdn_costs_one_resolve(hub, caplog):
    put(hub, "a.bin")
    file = open_file(f"{AT_COMMIT}/a.bin")
    file.read(0, 10)
    hub.cdn.forced_status = 403
    after(2.5, lambda: setattr(hub.cdn, "forced_status", None))
    with ThreadPoolExecutor(8) as pool:
        assert b"".join(pool.map(lambda i: file.read(1280 * i, 1280 * (i + 1)), range(8))) == BYTES
    assert hub.resolves.total() <= 2 and len(hub.cdn.requests) > 40
    assert "HTTP 403 from the Hub's CDN" in caplog.text


def test_scattered_403s_cost_no_resolve_and_lasting_ones_do_not_blame_the_token(hub):
    put(hub, "a.bin")
    hub.cdn.fail_every(2, ["403"])
    file = open_file(f"{AT_COMMIT}/a.bin", rs.Retry(patience=0.5, first_delay=0.001))
    assert b"".join(file.read(at, at + 256) for at in range(0, len(BYTES), 256)) == BYTES
    assert hub.resolves.total() == 1 and hub.cdn.faults > 30
    hub.cdn.forced_status = 403
    with pytest.raises(rs.StorageError, match=r"a\.bin still fails \(HTTP 403 from the Hub's CDN\)") as raised:
        file.read(0, 10)
    assert "token" not in str(raised.value)


def test_a_429_holds_back_the_process_until_the_window_ends(hub):
    for number in range(3):
        put(hub, f"{number}.bin")
    files = [open_file(f"{AT_COMMIT}/{number}.bin") for number in range(3)]
    hub.limit(api=0, resolvers=3, window=2, used_up=True)
    with pytest.raises(rs.StorageError, match=r"still fails \(HTTP 429\).*rate limit"):
        File(files[0].shard, Store(retry=rs.Retry(patience=0.05, first_delay=0.001))).read(0, 10)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda file: file.read(0, 10), files)) == [BYTES[:10]] * 3
    assert hub.rate_limited == 1


def test_a_listing_waits_for_the_window_too(hub):
    put(hub, "a.bin")
    hub.limit(api=1, resolvers=0, window=1)
    for _ in range(2):
        assert measure([f"{ON_BRANCH}/a.bin"], Store(retry=QUICK))[f"{ON_BRANCH}/a.bin"].size == len(BYTES)
    assert hub.rate_limited == 1


@pytest.mark.parametrize("workers", quick_first(1, [0, 2]))
def test_a_run_outlives_a_token_change_expired_urls_403s_and_a_429(hub, tmp_path, workers, caplog):
    paths = upload(hub, "jsonl", [1200] * 6, rows=text_rows)
    dataset = from_hub()
    caplog.set_level(logging.DEBUG)
    with rs.ResumableLoader(rs.resumable(dataset, lanes=2, retry=QUICK), 50, workers) as loader:
        batches = iter(loader)
        found = batch_ids(islice(batches, 2))
        hub.token = "hf_secondsecret"  # the old token is revoked a moment before the new one is saved
        after(2.3, lambda: (tmp_path / "home" / "token").write_text(hub.token))
        hub.cdn.reset(), hub.reset()
        hub.limit(api=0, resolvers=2, window=1, used_up=True)
        hub.cdn.revoke_all()
        found += batch_ids(islice(batches, 40))
        hub.cdn.forced_status = 403
        after(0.3, lambda: setattr(hub.cdn, "forced_status", None))
        found += batch_ids(batches)
        state = loader.state_dict()
    assert found == batch_ids(rs.ResumableLoader(rs.resumable(load(paths), lanes=2), 50))
    assert hub.cdn.refusals["invalid signature"] and hub.rate_limited
    assert "secret" not in caplog.text + json.dumps(state)


def test_a_token_that_was_never_good_or_was_passed_in_fails_at_once(hub):
    put(hub, "a.bin")
    implicit, explicit = open_file(f"{AT_COMMIT}/a.bin"), open_file(f"{AT_COMMIT}/a.bin", token=TOKEN)
    explicit.read(0, 10)
    hub.token = "another"
    hub.cdn.revoke_all()
    for file in (implicit, explicit):
        hub.reset()
        with pytest.raises(rs.StorageError, match=r"a\.bin cannot be read \(HTTP 401\).*token"):
            file.read(10, 20)
        assert len(hub.requests) == 1


def test_reads_use_the_client_factory(hub):
    put(hub, "a.bin")
    file, seen = open_file(f"{AT_COMMIT}/a.bin"), []

    def factory():
        client = default_client_factory()
        client.event_hooks["request"].append(lambda request: seen.append((request.method, request.url.port)))
        return client

    huggingface_hub.set_client_factory(factory)
    try:
        assert file.read(0, 10) == BYTES[:10]
    finally:
        huggingface_hub.set_client_factory(default_client_factory)
    assert seen == [("HEAD", hub.server_address[1]), ("GET", hub.cdn.server_address[1])]


def test_a_netrc_entry_does_not_get_in_the_way_of_the_token(hub, tmp_path, monkeypatch):
    put(hub, "a.bin")
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert open_file(f"{AT_COMMIT}/a.bin", rs.Retry(patience=0)).read(0, 10) == BYTES[:10]


def test_offline_mode_is_not_waited_out(hub, monkeypatch):
    put(hub, "a.bin")
    file = open_file(f"{AT_COMMIT}/a.bin")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(rs.StorageError, match="Unset HF_HUB_OFFLINE"):
        file.read(0, 10)


def test_a_fork_while_threads_are_reading_does_not_hang(hub):
    put(hub, "a.bin")
    file, done = open_file(f"{AT_COMMIT}/a.bin"), threading.Event()

    def keep_reading():
        while not done.is_set():
            file.read(0, 10)

    def read_in_child():
        os._exit(File(file.shard, file.store).read(10, 20) != BYTES[10:20])

    children = [multiprocessing.get_context("fork").Process(target=read_in_child) for _ in range(6)]
    with ThreadPoolExecutor(8) as pool:
        readers = [pool.submit(keep_reading) for _ in range(8)]
        try:
            for child in children:
                child.start()
                child.join(30)
                assert child.exitcode == 0
        finally:
            done.set()
            if child.is_alive():
                child.kill()
    assert [reader.result() for reader in readers] == [None] * 8


def test_a_file_replaced_on_a_branch_is_noticed_at_the_next_resolve(hub):
    put(hub, "a.bin"), put(hub, "a.bin", BYTES[::-1], LATER)
    pinned, moving = open_file(f"{AT_COMMIT}/a.bin"), open_file(f"{ON_BRANCH}/a.bin")
    assert pinned.read(0, 10) == moving.read(0, 10) == BYTES[:10]
    hub.head = LATER
    assert moving.read(10, 20) == BYTES[10:20]  # the link still leads to the old bytes, under a new ETag of the CDN
    hub.cdn.revoke_all()
    assert pinned.read(20, 30) == BYTES[20:30]
    with pytest.raises(rs.DataChangedError, match=r"a\.bin was replaced while it was being read"):
        moving.read(20, 30)


@needs_buckets
def test_a_rewrite_in_a_bucket_is_noticed(hub):
    (path,) = map(Path, write_shards(hub.root / "bucket" / "data", "jsonl", [8]))
    dataset, original = load(f"{IN_BUCKET}/data/*.jsonl"), path.read_bytes()
    stream, unopened = rs.resumable(dataset), open_file(f"{IN_BUCKET}/data/{path.name}", token=TOKEN)
    assert ids(islice(stream, 3)) == [0, 1, 2]
    path.write_bytes(original.replace(b"row 7", b"row 8"))
    with pytest.raises(rs.DataChangedError, match=r"part-000\.jsonl has the size it had"):
        rs.resumable(dataset).load_state_dict(stream.state_dict())
    with pytest.raises(rs.DataChangedError, match="was replaced"):
        unopened.read(0, 10)
    path.write_bytes(original)
    assert unopened.read(0, 10) == original[:10]


@pytest.mark.parametrize("in_git", [False, True])
@pytest.mark.parametrize("cached", [False, True])
def test_the_tag_that_states_hash_is_the_git_blob_id(hub, cached, in_git):
    hub.largest_in_git = 10_000_000 if in_git else -1
    paths = upload(hub, "jsonl", [3, 3])
    dataset = from_hub()
    if not cached:
        HfFileSystem.clear_instance_cache()
    tags = "".join(xxhash.xxh32_hexdigest(hashes(Path(path))[1].encode()) for path in paths)
    assert f'"tags": "{xxhash.xxh64_hexdigest(tags.encode())}"' in json.dumps(rs.resumable(dataset).state_dict())


@needs_buckets
def test_a_state_without_tags_fits_a_bucket(hub, monkeypatch):
    write_shards(hub.root / "bucket", "jsonl", [4, 4])
    dataset = load(f"{IN_BUCKET}/*.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr("resumable_streams.sources.files.file_list.short_tag", lambda tag: "")
        stream = rs.resumable(dataset)
        list(islice(stream, 3))
        state = stream.state_dict()
    resumed = rs.resumable(dataset)
    assert '"tags"' not in json.dumps(state) and '"tags"' in json.dumps(rs.resumable(dataset).state_dict())
    resumed.load_state_dict(state)
    assert ids(resumed) == [3, 4, 5, 6, 7]


@pytest.fixture
def many_files(hub, tmp_path):
    """25,000 paths in 110 folders, each of which leads to the same three rows."""
    (source,) = write_shards(tmp_path, "parquet", [3])
    names = [f"data/crawl-{number % 110:03d}/{number:05d}.parquet" for number in range(25_000)]
    hub.virtual[COMMIT] = dict.fromkeys(names, Path(source))
    return sorted(names)


@pytest.mark.heavy
def test_wrapping_and_resuming_25000_files_add_no_api_call(hub, many_files):
    dataset = from_hub(data_files="data/*/*.parquet")
    hub.reset()
    stream = rs.resumable(dataset)
    assert "25,000 shards" in stream.explain() and ids(islice(stream, 4)) == [0, 1, 2, 0]
    with ThreadPoolExecutor(1) as pool:  # HfFileSystem has an instance for each thread
        resumed = pool.submit(rs.resumable, dataset).result()
    resumed.load_state_dict(stream.state_dict())
    assert ids(islice(resumed, 3)) == [1, 2, 0]
    assert hub.api_calls == 0 and hub.resolves.total() <= 4


def test_a_cold_listing_takes_a_call_for_each_page_and_never_lists_far_more_than_is_wanted(hub, many_files):
    def calls(names):
        hub.reset()
        assert len(measure([f"{AT_COMMIT}/{name}" for name in names], Store())) == len(names)
        return hub.api_calls

    assert calls(many_files) == 26
    assert calls([many_files[0], many_files[-1]]) == 1
    assert calls(many_files[::16]) <= 6
    assert measure([f"{AT_COMMIT}/data/absent.parquet"], Store()) == {}


def test_a_large_listing_of_a_branch_comes_from_the_cache(hub, many_files):
    hub.virtual[COMMIT] = dict(islice(hub.virtual[COMMIT].items(), 2000))
    urls = [f"hf://{name}" for name in HfFileSystem().glob(f"{ON_BRANCH}/data/*/*.parquet")]
    hub.reset()
    assert len(measure(urls, Store())) == 2000 and hub.api_calls == 0


@pytest.mark.parametrize("context", quick_first(1, ["fork", "spawn"]))
def test_rows_are_exact_while_every_third_request_fails(hub, context):
    paths = upload(hub, "jsonl.gz", [150] * 4, rows=text_rows)
    dataset = from_hub(token=TOKEN)
    HfFileSystem.clear_instance_cache()
    hub.fail_every(3), hub.cdn.fail_every(3)
    with rs.ResumableLoader(rs.resumable(dataset, retry=QUICK), 10, 2, multiprocessing_context=context) as loader:
        head, state = batch_ids(islice(loader, 25)), loader.state_dict()
    resumed = rs.ResumableLoader(rs.resumable(dataset, retry=QUICK), 10)
    resumed.load_state_dict(state)
    assert head + batch_ids(resumed) == batch_ids(rs.ResumableLoader(rs.resumable(load(paths), lanes=2), 10))
    assert hub.faults >= 2 and hub.cdn.faults >= 4 and "secret" not in json.dumps(state)


def test_a_dataset_that_has_moved_on_names_the_revision(hub):
    upload(hub, "jsonl", [1] * 8)
    shutil.copytree(hub.root / COMMIT, hub.root / LATER)
    (hub.root / LATER / "data" / "train-006.jsonl").write_bytes(encode(make_rows(1, 1), "jsonl"))
    stream = rs.resumable(from_hub())
    assert ids(islice(stream, 3)) == [0, 1, 2]
    hub.head = LATER
    with pytest.raises(rs.DataChangedError, match=f'pass revision="{COMMIT}"'):
        rs.resumable(from_hub()).load_state_dict(stream.state_dict())
    resumed = rs.resumable(from_hub(revision=COMMIT))
    resumed.load_state_dict(stream.state_dict())
    assert ids(resumed) == [3, 4, 5, 6, 7]


def test_a_mirror_that_redirects_to_the_hub_costs_one_resolve(hub, monkeypatch):
    put(hub, "a.bin")
    file = open_file(f"{AT_COMMIT}/a.bin")
    with FileServer(hub.root) as mirror:
        mirror.answer = lambda request: (308, {"Location": hub.address + request.path}, b"")
        # It stands for huggingface.co.
        monkeypatch.setattr(_http, "_is_same_or_hub_host", lambda _, url: url.startswith(hub.address), raising=False)
        file = File(file.shard, Store({"hf": {"endpoint": mirror.address}}, QUICK))
        assert b"".join(file.read(at, at + 1024) for at in range(0, len(BYTES), 1024)) == BYTES
    assert hub.resolves == {"a.bin": 1} and len(mirror.requests) == 1


def test_a_429_names_the_limits_without_a_login(hub):
    put(hub, "a.bin")
    file = open_file(f"{AT_COMMIT}/a.bin", rs.Retry(patience=0))
    hub.limit(api=10, resolvers=10, window=1, used_up=True)
    with pytest.raises(rs.StorageError, match="Without a login, the Hub allows 3,000 resolves and 500 API calls"):
        file.read(0, 10)
