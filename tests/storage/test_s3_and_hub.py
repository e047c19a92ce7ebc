"""s3fs against moto's server, and the real HfFileSystem against a stand-in."""

import json
import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

import resumable_streams as rs
from tests.support.data import batch_ids, encode, ids, load, make_rows, text_rows, write_shards
from tests.support.hub import TOKEN, Cdn, Hub, Proxy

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
        proxy.put = lambda name, data: client.put_object(Bucket=bucket, Key=f"data/{name}", Body=data)
        proxy.load = lambda kind: load(f"s3://{bucket}/data/*.{kind}", storage_options=options)
        yield proxy


@pytest.mark.parametrize("context", ["fork", "spawn"])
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


def test_s3_lists_1000_files_in_a_few_requests_and_notices_a_rewritten_one(s3):
    for i in range(1000):
        s3.put(f"{i:04d}.txt", encode(make_rows(1, i), "txt"))
    dataset = s3.load("txt")
    s3.reset()
    stream = rs.resumable(dataset)
    assert len(s3.requests) <= 3
    assert ids(islice(stream, 3)) == [0, 1, 2] and len(s3.requests) <= 10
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


OLD, NEW = "a" * 40, "b" * 40
# HF_ENDPOINT is read on import, so these run in a process of their own.
ON_THE_HUB = """
import json, sys, urllib.request
from itertools import islice
import datasets, resumable_streams as rs
from tests.support.data import batch_ids, ids
from tests.support.hub import REPO, TOKEN

def load(**options):
    return datasets.load_dataset(REPO, split="train", streaming=True, token=TOKEN, **options)

def tell(message):
    print(json.dumps(message), flush=True)
    input()

retry = rs.Retry(patience=30, first_delay=0.005, stall=0.5)
if __name__ == "__main__":
"""


@pytest.fixture
def hub(tmp_path):
    with Cdn(tmp_path / "hub") as cdn, Hub(tmp_path / "hub", cdn, OLD) as running:
        yield running


@pytest.fixture
def client(hub, tmp_path):
    """Runs a script against the hub. Each `next` gives what it tells, while the script waits."""
    processes = []

    def run(body):
        (script := tmp_path / "client.py").write_text(ON_THE_HUB + body)
        environment = {
            "HF_ENDPOINT": hub.address,
            "HF_HOME": str(tmp_path / "home"),
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
        process = subprocess.Popen(
            [sys.executable, script], stdin=-1, stdout=-1, text=True, env=os.environ | environment
        )
        processes.append(process)
        while line := process.stdout.readline():
            yield json.loads(line)
            print(file=process.stdin, flush=True)
        raise AssertionError("the client ended early")

    yield run
    for process in processes:
        process.kill()
        process.communicate()


def test_hub_rows_are_exact_while_every_third_request_fails(hub, client):
    paths = write_shards(hub.root / OLD / "data", "jsonl.gz", [150] * 4, prefix="train", rows=text_rows)
    told = client("""
    dataset = load()
    tell("loaded")
    for context in ("fork", "spawn"):
        with rs.ResumableLoader(rs.resumable(dataset, retry=retry), 10, 2, multiprocessing_context=context) as loader:
            head, state = batch_ids(islice(loader, 25)), loader.state_dict()
        resumed = rs.ResumableLoader(rs.resumable(dataset, retry=retry), 10)
        resumed.load_state_dict(state)
        tell([head + batch_ids(resumed), state])
""")
    next(told)
    hub.fail_every(3), hub.cdn.fail_every(3)
    for _ in range(2):
        found, state = next(told)
        assert found == batch_ids(rs.ResumableLoader(rs.resumable(load(paths), lanes=2), 10))
        assert TOKEN not in json.dumps(state)
    assert hub.faults >= 4 and hub.cdn.faults >= 4


def test_hub_lists_1000_files_in_a_few_requests_and_names_the_revision(hub, client):
    write_shards(hub.root / OLD / "data", "jsonl", [1] * 1000, prefix="train")
    shutil.copytree(hub.root / OLD, hub.root / NEW)
    (hub.root / NEW / "data" / "train-500.jsonl").write_bytes(encode(make_rows(1, 505), "jsonl"))
    told = client(f"""
    dataset = load()
    tell("loaded")
    stream = rs.resumable(dataset)
    assert "seeks to a byte offset" in stream.explain()
    tell(ids(islice(stream, 3)))
    try:
        rs.resumable(load()).load_state_dict(stream.state_dict())
    except rs.DataChangedError as error:
        tell(str(error))
    resumed = rs.resumable(load(revision="{OLD}"))
    resumed.load_state_dict(stream.state_dict())
    tell(ids(islice(resumed, 2)))
""")
    next(told), hub.reset()
    assert next(told) == [0, 1, 2]
    assert len([path for _, path, _ in hub.requests if "/api/" in path]) <= 5 and len(hub.requests) <= 15
    hub.head = NEW
    assert f'pass revision="{OLD}"' in next(told)
    assert next(told) == [3, 4]
