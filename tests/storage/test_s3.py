"""s3fs against moto's server."""

import gzip
import hashlib
import json
import math
import multiprocessing
import os
import random
import signal
import sys
import warnings
from itertools import count, islice
from pathlib import Path

import datasets
import pytest

import resumable_streams as rs
from resumable_streams.storage.file import File
from resumable_streams.storage.listing import list_shards, measure
from resumable_streams.storage.settings import Store
from tests.support.data import batch_ids, encode, flat, ids, load, make_rows, text_rows, write_shards
from tests.support.marks import quick_first
from tests.support.ranks import FORK_SERVER
from tests.support.server import Proxy

QUICK = rs.Retry(patience=30, first_delay=0.005, stall=0.5)


@pytest.fixture(scope="module")
def moto():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def s3(moto, tmp_path):
    import boto3

    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{moto}", region_name="us-east-1")
    bucket = f"bucket-{os.urandom(4).hex()}"
    client.create_bucket(Bucket=bucket)
    with Proxy(moto) as proxy:
        options = {"endpoint_url": proxy.address, "key": "dummy", "secret": "secret-key"}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}  # or botocore hides the faults from us
        proxy.put = lambda name, data, **more: client.put_object(Bucket=bucket, Key=f"data/{name}", Body=data, **more)
        proxy.folder, proxy.options = f"s3://{bucket}/data", dict(options)  # load_dataset adds to its own
        proxy.load = lambda kind: load(f"s3://{bucket}/data/*.{kind}", storage_options=options)
        yield proxy


@pytest.mark.parametrize("context", ["fork", FORK_SERVER], ids=["fork", "pickled"])
def test_s3_rows_are_exact_while_every_third_request_fails(s3, tmp_path, context):
    paths = write_shards(tmp_path, "parquet", [200] * 4, rows=text_rows, group=50)
    for path in map(Path, paths):
        s3.put(path.name, path.read_bytes())
    dataset = s3.load("parquet")
    s3.fail_every(3)
    with rs.ResumableLoader(rs.resumable(dataset, retry=QUICK), 10, 2, multiprocessing_context=context) as loader:
        found, state = batch_ids(islice(loader, 30)), loader.state_dict()
    with rs.ResumableLoader(rs.resumable(dataset, retry=QUICK), 10) as loader:
        loader.load_state_dict(state)
        found += batch_ids(loader)
    assert found == batch_ids(rs.ResumableLoader(rs.resumable(load(paths), lanes=2), 10))
    assert s3.faults >= 4 and "secret" not in json.dumps(state)


def test_s3_lists_1000_files_in_a_few_requests_and_notices_a_rewritten_one(s3, monkeypatch):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    bucket = s3.folder.split("/")[2]
    for i in range(1000):  # straight into moto's store, since 1,000 uploads take many seconds
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(bucket, f"data/{i:04d}.txt", encode(make_rows(1, i), "txt"))
    # `load_dataset` would make a request for each file, only to name its cache.
    monkeypatch.setattr("datasets.data_files._get_single_origin_metadata", lambda *_, **__: ())
    dataset = s3.load("txt")
    s3.reset()
    stream = rs.resumable(dataset)
    assert len(s3.requests) <= 3
    assert ids(islice(stream, 3)) == [0, 1, 2] and len(s3.requests) <= 10
    # A few files of a large prefix are asked for one by one, and their tags are those of the listing.
    s3.reset()
    entries = measure([f"{s3.folder}/{i:04d}.txt" for i in (0, 999)], Store({"s3": s3.options}))
    assert [method for method, _, _ in s3.requests] == ["HEAD"] * 2
    listed = measure([f"{s3.folder}/{i:04d}.txt" for i in range(1000)], Store({"s3": s3.options}))
    assert entries.items() <= listed.items()
    assert entries[f"{s3.folder}/0000.txt"].tag == hashlib.md5(encode(make_rows(1), "txt")).hexdigest()
    s3.put("0900.txt", encode(make_rows(1, 905), "txt"))
    with pytest.raises(rs.DataChangedError, match=r"0900\.txt has the size it had"):
        rs.resumable(dataset).load_state_dict(stream.state_dict(), manifest=stream.manifest())


def test_s3_notices_a_file_replaced_while_open(s3):
    data = encode(list(text_rows(1500)), "txt")
    s3.put("a.txt", data)
    rows = iter(rs.resumable(s3.load("txt")))
    next(rows)
    s3.put("a.txt", data.swapcase())
    with pytest.raises(rs.DataChangedError, match="replaced while it was being read"):
        list(rows)


@pytest.mark.parametrize("count", [2, 12])
def test_explicit_urls_need_no_permission_to_list(s3, count):
    for i in range(count):
        s3.put(f"{i}.txt", encode(make_rows(1, i), "txt"))
    denial, passed_on = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", s3.answer
    s3.answer = lambda request: (403, {}, denial) if "list-type" in request.path else passed_on(request)
    dataset = load([f"{s3.folder}/{i}.txt" for i in range(count)], storage_options=s3.options)
    s3.reset()
    assert ids(rs.resumable(dataset)) == list(range(count))
    assert sum("list-type" in path for _, path, _ in s3.requests) == (count > 8)


def test_a_listing_is_given_up_when_it_costs_more_than_asking_for_each_file(s3):
    for i in range(40):
        s3.put(f"{i:02d}.txt", b"row\n")
    passed_on = s3.answer

    def in_pages_of_two(request):
        request.path += "&max-keys=2" * ("list-type" in request.path)
        return passed_on(request)

    s3.answer = in_pages_of_two
    assert len(measure([f"{s3.folder}/{i:02d}.txt" for i in range(0, 40, 2)], Store({"s3": s3.options}))) == 20
    assert [method for method, _, _ in s3.requests] == ["GET"] * 2 + ["HEAD"] * 18


def test_an_object_stored_with_content_encoding_gives_every_row(s3):
    rows = list(text_rows(1000))
    s3.put("a.jsonl.gz", gzip.compress(encode(rows, "jsonl")), ContentEncoding="gzip")
    # Without features, load_dataset reads the head itself, and its decompression passes s3fs an option of aiohttp.
    features = datasets.Features({"id": datasets.Value("int64"), "text": datasets.Value("string")})
    assert list(rs.resumable(load(f"{s3.folder}/a.jsonl.gz", storage_options=s3.options, features=features))) == rows


REFRESH = """
import json, os, sys
if not os.path.exists(sys.argv[1]):
    open(sys.argv[1], "w").close()
    sys.exit("the credential service is busy")
print(json.dumps({"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy"}))
"""


def test_a_credential_refresh_that_fails_once_is_retried(s3, tmp_path, monkeypatch, caplog):
    s3.put("a.txt", b"content")
    (tmp_path / "refresh.py").write_text(REFRESH)
    command = f"{sys.executable} {tmp_path / 'refresh.py'} {tmp_path / 'failed-once'}"
    (tmp_path / "config").write_text(f"[profile job]\nregion = us-east-1\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    store = Store({"s3": {"endpoint_url": s3.address, "profile": "job"}}, QUICK)
    assert File(list_shards([f"{s3.folder}/a.txt"], store)[1][0], store).read(0, 7) == b"content"
    assert "CredentialRetrievalError; trying again" in caplog.text


@pytest.mark.parametrize(("bucket", "requests"), [("data--use1-az4--x-s3", 1), ("alias", 1 + 12)])
def test_a_directory_bucket_lists_only_whole_folders(monkeypatch, bucket, requests):
    pytest.importorskip("s3fs")
    from botocore.exceptions import ClientError

    keys, calls = [f"data/part-{number:02d}.txt" for number in range(12)], []

    async def call(fs, store, method, arguments):  # moto has no such buckets
        calls.append(method)
        if method == "head_object":
            return {"ContentLength": 5}
        if not arguments["Prefix"].endswith("/"):
            raise ClientError(
                {"Error": {"Code": "InvalidRequest"}, "ResponseMetadata": {"HTTPStatusCode": 400}}, method
            )
        return {"Contents": [{"Key": key, "Size": 5} for key in keys]}

    monkeypatch.setattr("resumable_streams.storage.backends.s3._call", call)
    found = measure([f"s3://{bucket}/{key}" for key in keys], Store({"s3": {"anon": True}}))
    assert [entry.size for entry in found.values()] == [5] * 12 and len(calls) == requests


@pytest.mark.parametrize(("before", "after"), quick_first(1, [(1, 1), (2, 2), (1, 2), (2, 1)]))
def test_a_save_to_s3_that_is_killed_at_any_write_leaves_one_that_loads(s3, moto, tmp_path, monkeypatch, before, after):
    import s3fs

    monkeypatch.setattr("resumable_streams.storage.chunks.CHUNK", 4096)
    monkeypatch.setattr("resumable_streams.storage.compression.gzip.CHECKPOINT_EVERY", 12_000)
    dataset = load(write_shards(tmp_path, "jsonl.gz", [300] * 2, rows=text_rows))
    options = {**s3.options, "endpoint_url": f"http://127.0.0.1:{moto}"}  # the proxy passes on reads only
    expected, real, left = ids(rs.resumable(dataset, lanes=2)), s3fs.S3FileSystem._call_s3, [math.inf]

    async def call(self, method, *args, **kwargs):
        if method in ("put_object", "delete_object", "delete_objects"):
            left[0] -= 1
            if left[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)
        return await real(self, method, *args, **kwargs)

    def ranks_at(step, world_size):
        streams = [rs.resumable(dataset, lanes=2, rank=rank, world_size=world_size) for rank in range(world_size)]
        loaders = [rs.ResumableLoader(stream, 2 // world_size) for stream in streams]
        assert [loader.skip(step) for loader in loaders] == [step] * world_size
        return loaders

    def save(loaders, url, step):
        for loader in loaders:
            loader.save(url, extra={"step": step}, storage_options=options)

    def save_until_killed(url, writes):
        left[0] = writes
        save(new, url, 280)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call)
    old, new, steps = ranks_at(150, before), ranks_at(280, after), []
    for writes in count():
        save(old, url := f"{s3.folder}/saved-{writes}", 150)
        process = multiprocessing.get_context("fork").Process(target=save_until_killed, args=(url, writes))
        process.start(), process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        was_killed, loader = process.exitcode != 0, rs.ResumableLoader(dataset, 2)
        with warnings.catch_warnings():  # a missing window would still be an error
            warnings.filterwarnings("ignore", ".*the newest save lacks", rs.ResumableWarning)
            steps.append(loader.load(url, storage_options=options)["step"])
        assert flat(batch_ids(loader)) == expected[2 * steps[-1] :]
        if not was_killed:
            break
    assert steps == sorted(steps) and set(steps) == {150, 280} and len(steps) > 4


def test_any_rewritten_file_is_refused_by_its_hash_in_the_listing(s3):
    def content(number, order):
        return encode(make_rows(3, 1000 + 3 * number)[::order], "jsonl")

    def listed_anew():
        pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
        return rs.resumable(s3.load("jsonl"))

    for number in range(12):
        s3.put(f"{number:02d}.jsonl", content(number, 1))
    stream = listed_anew()
    list(islice(stream, 17))
    for number in random.Random(0).sample(range(12), 3):
        s3.put(f"{number:02d}.jsonl", content(number, -1))
        with pytest.raises(rs.DataChangedError):
            listed_anew().load_state_dict(stream.state_dict())
        s3.put(f"{number:02d}.jsonl", content(number, 1))
    listed_anew().load_state_dict(stream.state_dict())


def test_a_cache_serves_an_object_until_it_changes(s3, tmp_path):
    cache = rs.Cache(tmp_path, max_bytes=1e8)
    for start in (100, 200):
        s3.put("a.jsonl", encode(make_rows(50, start), "jsonl"))
        dataset = s3.load("jsonl")
        first, second = (rs.resumable(dataset, cache=cache) for _ in range(2))
        assert ids(first) == list(range(start, start + 50))
        s3.reset()
        assert ids(second) == list(range(start, start + 50)) and not s3.requests
