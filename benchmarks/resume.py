"""Time and bytes to the first row of a resume, over HTTP with 10 ms latency and 100 MB/s."""

import os
import statistics
from functools import partial

import resumable_streams as rs
from tests.support.data import load

from .harness import first_row_of_datasets, first_row_of_ours, serving, shards, states_at, timed

CASES = {
    "JSONL": ("jsonl", 35_000, {}),
    "text": ("txt", 37_000, {}),
    "CSV": ("csv", 36_000, {}),
    "Parquet": ("parquet", 85_000, {}),
    "Arrow": ("arrow", 36_000, {}),
    "JSONL, one gzip member": ("jsonl.gz", 130_000, {}),
    "Parquet, one group, page index": ("parquet", 170_000, {"group": 10**6, "write_page_index": True}),
    "Parquet, one group, no index": ("parquet", 85_000, {"group": 10**6}),
}
SHARES = (0.01, 0.5, 0.9)


def measure(server, call, runs):
    times = []
    for _ in range(runs):
        server.settle(), server.reset()
        seconds, result = timed(call)
        times.append(seconds)
    return statistics.median(times), server.settle() / 1e6, result


def run():
    with serving() as server:
        for name, (kind, rows, options) in CASES.items():
            paths, stops = shards(kind, rows, **options), [int(share * rows) for share in SHARES]
            local, urls = load(paths), server.urls(paths)
            remote = load(urls)
            ours, theirs = states_at(rs.resumable(local), stops), states_at(local, stops)
            resharded = states_at(local.reshard(), stops) if kind == "parquet" else None
            for number, share in enumerate(SHARES):
                seconds, megabytes, row = measure(server, partial(first_row_of_ours, remote, ours[number]), 5)
                result = {"format": f"{name}, {os.path.getsize(paths[0]) / 1e6:.0f} MB", "at": f"{share:.0%}"}
                result |= {"ours ms": seconds * 1e3, "ours MB": megabytes}
                result |= dict.fromkeys(["`datasets` ms", "`datasets` MB", "times as fast"], "fails")
                result |= dict.fromkeys(["resharded ms", "resharded MB"], "")
                if kind != "txt":  # `datasets` cannot iterate text over HTTP
                    slow, fetched, (expected, _) = measure(
                        server, partial(first_row_of_datasets, remote, theirs[number]), 3
                    )
                    assert row["id"] == expected["id"] == stops[number]
                    result |= {"`datasets` ms": slow * 1e3, "`datasets` MB": fetched, "times as fast": slow / seconds}
                if resharded:
                    slow, fetched, _ = measure(
                        server, lambda d=remote, s=resharded[number]: first_row_of_datasets(d.reshard(), s), 3
                    )
                    result |= {"resharded ms": slow * 1e3, "resharded MB": fetched}
                yield result
