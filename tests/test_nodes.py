"""An elastic job on two nodes, with ranks that are killed and a node that leaves. `make test-nodes` runs this."""

import json
import sys
import time
from pathlib import Path

import pytest

import resumable_streams as rs
from tests.support import elastic_job
from tests.support.data import batch_ids, flat, write_shards
from tests.support.elastic_job import FAULTS, GLOBAL_BATCH, ROWS, SIZES, make_stream
from tests.support.namespaces import INTERFACE, two_nodes

SECONDS = 1200
pytestmark = [pytest.mark.nodes, pytest.mark.timeout(SECONDS + 120)]


def start_torchrun(node, host, folder):
    options = {
        "nnodes": "1:2",
        "nproc-per-node": 2,
        "max-restarts": 20,
        "rdzv-backend": "c10d",
        "rdzv-endpoint": f"{host.address}:29400",
        "rdzv-id": "test",
        "rdzv-conf": f"is_host={node is host},last_call_timeout=30",
        "local-addr": node.address,
    }
    launcher = [sys.executable, "-m", "torch.distributed.run", *(f"--{key}={value}" for key, value in options.items())]
    environment = {"GLOO_SOCKET_IFNAME": INTERFACE, "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    # With one store for all attempts, torch's own init_process_group dials the addresses of the last one.
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    node.start([*launcher, elastic_job.__file__, folder], folder / f"output-{node.address}", environment)


def attempts_in(folder):
    """Oldest first: the step that each resumed from, its ranks, and the rows that all ranks got in each step."""
    attempts = {}
    for entry in flat(map(json.loads, path.read_text().splitlines()) for path in sorted(folder.glob("log-*"))):
        attempt = attempts.setdefault(entry.pop("attempt"), {"steps": {}})
        if "ids" in entry:
            attempt["steps"].setdefault(entry["step"], []).extend(entry["ids"])
        else:
            attempt.update(entry)
    return [attempts[key] for key in sorted(attempts)]


def test_no_row_is_lost_or_repeated(tmp_path):
    write_shards(tmp_path / "data", "jsonl", SIZES)
    with two_nodes() as (staying, leaving):
        began = time.monotonic()
        for node in (staying, leaving):
            start_torchrun(node, staying, tmp_path)
        while staying.process.poll() is None and time.monotonic() < began + SECONDS:
            if (tmp_path / f"fault-{len(FAULTS) - 1}").exists() and leaving.process.poll() is None:
                leaving.lose_power()
            time.sleep(0.2)
        seconds = time.monotonic() - began
        assert staying.process.poll() == 0, (tmp_path / f"output-{staying.address}").read_text()[-6000:]
        assert staying.processes() == []  # no worker has outlived a killed rank

    attempts, counted = attempts_in(tmp_path), {}
    assert len(list(tmp_path.glob("fault-*"))) == len(FAULTS)
    starts = [(attempt["start"], attempt["world_size"]) for attempt in attempts]
    assert sorted(set(starts)) == [(0, 4), (10, 4), (20, 4), (40, 4), (50, 2)]
    for attempt in attempts:  # a resume discards the steps after its checkpoint
        counted = {step: ids for step, ids in counted.items() if step <= attempt["start"]} | attempt["steps"]
    assert sorted(flat(counted.values())) == list(range(ROWS))
    assert json.loads((tmp_path / "counts").read_text()) == [1] * ROWS
    unbroken = batch_ids(rs.ResumableLoader(make_stream(tmp_path), GLOBAL_BATCH))
    assert {step: sorted(ids) for step, ids in counted.items()} == dict(enumerate(map(sorted, unbroken), 1))
    print(
        f"\n{ROWS} rows in {len(counted)} steps, {len(attempts) - 1} restarts, {seconds:.0f} s. (step, ranks): {starts}"
    )
