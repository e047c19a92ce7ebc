"""One lane's rate over a server with 50 ms latency and 100 MB/s a connection."""

import os

import resumable_streams as rs
from tests.support.data import load

from .harness import drain, serving, shards, side_by_side


def run():
    with serving(latency=0.05) as server:
        for kind, rows in (("jsonl", 35_000), ("parquet", 85_000), ("jsonl.gz", 130_000)):
            paths = shards(kind, rows, count=1 if kind == "jsonl.gz" else 4)
            local, remote = rs.resumable(load(paths)), rs.resumable(load(server.urls(paths)))
            times = side_by_side({"local": lambda s=local: drain(s), "remote": lambda s=remote: drain(s)}, runs=3)
            rates = {name: sum(map(os.path.getsize, paths)) / 1e6 / seconds for name, seconds in times.items()}
            yield {
                "format": f"{kind}, {len(paths)} x 100 MB",
                "local MB/s": rates["local"],
                "remote MB/s": rates["remote"],
                "share of the lower of local and 100 MB/s": f"{rates['remote'] / min(100, rates['local']):.0%}",
            }
