"""Rows a second and resume time on local files, beside every peer that is installed (`make bench` installs all)."""

import importlib
import os
import pickle
import shutil
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import orjson
import pyarrow.parquet as pq

import resumable_streams as rs
from tests.support.data import load

from . import harness
from .harness import drain, shards, side_by_side, timed

SHARES = (0.01, 0.25, 0.5, 0.75, 0.9, 0.99)
CASES = {
    "JSONL, 2.7 KB rows": ("jsonl", 35_000, 2700, 1000),
    "Parquet, 2.7 KB rows": ("parquet", 85_000, 2700, 1000),
    "JSONL, 100 B rows": ("jsonl", 300_000, 20, 1000),
    "Parquet, 100 B rows": ("parquet", 300_000, 60, 10_000),
    "gzip JSONL, 2.7 KB rows": ("jsonl.gz", 130_000, 2700, 1000),
}


def wrapping(wrap, formats=("jsonl", "jsonl.gz", "parquet")):
    def open_rows(dataset, state=None):
        stream = wrap(dataset)
        if state:
            stream.load_state_dict(state)
        return iter(stream), stream.state_dict

    return SimpleNamespace(FORMATS=formats, prepare=lambda files, kind, workdir: load(files), open_rows=open_rows)


def contenders():
    found = {
        "ours": wrapping(rs.resumable),
        "`datasets`": wrapping(lambda dataset: dataset.shard(1, 0)),  # a copy, without the last run's state
        "`datasets`, resharded": wrapping(lambda dataset: dataset.reshard(), ("parquet",)),
    }
    for name in ("Grain", "LitData", "Zephon"):
        try:
            found[name] = importlib.import_module(f"benchmarks.peers.{name.lower()}_peer")
        except ImportError:
            print(f"{name} is not installed, and is left out.")
    return found


def bare(path):
    if path.endswith(".parquet"):
        for batch in pq.ParquetFile(path).iter_batches(1000):
            drain(batch.to_pylist())
    else:
        from isal.igzip import open as open_gzip

        with (open_gzip if path.endswith(".gz") else open)(path, "rb") as file:
            for line in file:
                orjson.loads(line)


def private_copy(paths, name):
    """Peers write their indexes beside the data."""
    place = harness.folder / "peers" / "".join(filter(str.isalpha, name))
    shutil.rmtree(place, ignore_errors=True)
    (place / "data").mkdir(parents=True)
    for path in paths:
        os.link(path, place / "data" / Path(path).name)
    return sorted(map(str, (place / "data").iterdir())), str(place)


def resume_times(peer, handle, count):
    rows, state_of = peer.open_rows(handle)
    stops, states = [int(share * count) for share in SHARES], []
    for before, stop in zip([0, *stops], stops):
        drain(islice(rows, stop - before))
        states.append(pickle.dumps(state_of()))
    del rows

    def first(state):
        rows, _ = peer.open_rows(handle, pickle.loads(state))
        return next(rows), rows

    times = []
    for stop, state in zip(stops, states):
        runs = [(seconds, result[0]["id"]) for seconds, result in (timed(partial(first, state)) for _ in range(3))]
        assert all(found == stop for _, found in runs)
        times.append(sorted(runs)[1][0])
    return times


def run():
    peers, curves = contenders(), {}
    for case, (kind, count, length, group) in CASES.items():
        paths, handles, preparing = shards(kind, count, length, group=group), {}, {}
        for name, peer in peers.items():
            if kind in peer.FORMATS:
                files, place = private_copy(paths, name)
                # The first row is included: Zephon decompresses a gzip file to disk when it first reads it.
                seconds, handles[name] = timed(partial(peer.prepare, files, kind, place))
                preparing[name] = seconds + timed(lambda p=peer, h=handles[name]: next(p.open_rows(h)[0]))[0]
        calls = {name: lambda p=peers[name], h=handle: drain(p.open_rows(h)[0]) for name, handle in handles.items()}
        times = side_by_side({**calls, "bare loop": partial(bare, paths[0])}, runs=3)
        for name, seconds in times.items():
            curve = resume_times(peers[name], handles[name], count) if name in handles else None
            if curve and length > 1000:
                curves.setdefault(case, {})[name] = curve
            yield {
                "data": case,
                "reader": name,
                "thousand rows/s": count / seconds / 1e3,
                "ours is": f"{seconds / times['ours']:.2f}x",
                "resume at 90%, ms": curve[SHARES.index(0.9)] * 1e3 if curve else "",
                "index and first row, ms": preparing[name] * 1e3 if curve else "",
            }
    plot(curves, list(peers))


def plot(curves, names):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    lines = {}
    for axes, (case, by_name) in zip(figure.subplots(1, len(curves), sharey=True), curves.items()):
        for name, times in by_name.items():
            style = {
                "color": f"C{names.index(name)}",
                "marker": "osD^vP"[names.index(name)],
                "linewidth": 1 + 2 * (name == "ours"),
            }
            label = "resumable_streams" if name == "ours" else name.replace("`", "")
            (lines[label],) = axes.plot([100 * share for share in SHARES], [1e3 * each for each in times], **style)
        axes.set(title=case.partition(",")[0], xlabel="position in a local 100 MB file (%)", yscale="log")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("time to the first row (ms)")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(harness.folder / "resume.png", dpi=110)
