"""The `resumable-streams` command."""

import argparse
import json
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .core.node import Node
from .errors import DataChangedError, ResumableError
from .reports.fetch.saves import Save, read_save
from .reports.progress import progress_of, seen_counts
from .sources.base import Source, open_files, sources_in
from .sources.files.file_list import FileSummary, change_of, short_tag, unpack
from .sources.files.span_reader import SpanAnchor
from .state import checkpoint
from .state.counts import counts_in
from .state.lane_snapshot import LaneSnapshot
from .state.schema import State, window_names
from .state.upgrade import saved_plan, saved_snapshot
from .state.window_files import WindowFiles
from .state.windows import if_sound
from .storage.file import File
from .storage.listing import measure
from .storage.settings import Shard, Store

FITS, CHANGED, UNKNOWN = range(3)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="resumable-streams", description="Look inside a saved data state.")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="show the step, the rows, the share read and each lane's files")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    verify = commands.add_parser("verify", help="check that the data still fits; exit 0 if so, 1 if not, 2 if unknown")
    verify.add_argument("--storage-options", type=json.loads, default={}, metavar="JSON", help="fsspec's, by protocol")
    for command in (inspect, verify):
        command.add_argument("checkpoint", help="a checkpoint of save() or a trainer, or a state as JSON or .pt")
    options = parser.parse_args(arguments)
    try:
        state, manifest, extra, folder = _read(options.checkpoint)
        if options.command == "verify":
            _report_windows(state, checkpoint.windows_of(folder or options.checkpoint))
            return _verify(state, manifest, Store(options.storage_options))
    except (ResumableError, OSError) as error:
        print(f"resumable-streams: {error}", file=sys.stderr)
        return UNKNOWN
    summary = summarize(state, extra)
    print(json.dumps(summary, indent=2) if options.json else "\n".join(_lines(summary)))
    return 0


def _read(path: str) -> Save:
    if Path(path).suffix not in (".pt", ".pth"):
        return read_save(path, needs_steps=False)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise ResumableError(
            f"{path} cannot be loaded safely: it is damaged, or holds objects that could run code. If you trust it, "
            "load it yourself and write the data state alone with json.dump."
        ) from None
    return read_save([saved], needs_steps=False)


def summarize(state: State, extra: dict[str, Any]) -> dict[str, Any]:
    saved = saved_snapshot(state)
    root, lanes = saved.plan.root, saved.lanes
    counts = counts_in(root, lanes.values())
    progress = progress_of(saved.plan, saved.rows, [counts], is_over=saved.finished)
    seen = seen_counts(saved.plan, saved.epoch, counts, progress)
    return {
        "step": extra.get("step", state["batches"]),
        **{key: state.get(key) for key in ("epoch", "batches", "world_size")},
        "rows": progress.rows,
        "read": progress.read,
        "total": progress.total,
        "bad_rows": progress.bad_rows,
        "bad_files": progress.bad_files,
        "excluded": progress.excluded,
        "share": progress.share,
        "sources": list(map(_source, sources_in(root))),
        "mix": {name: source._asdict() for name, source in progress.sources.items()},
        "weights": saved.plan.weights or None,
        "seen": {name: each._asdict() for name, each in seen.items()},
        "pack": progress.pack._asdict(),
        "lanes": [
            {"lane": number, "rows": lane.rows, "open": list(_open_files(root, lane))} for number, lane in lanes.items()
        ],
    }


def _source(source: Source) -> dict[str, object]:
    keys = ("root", "count", "bytes", "revision")
    if not source.corpus:
        return {"format": "map-style", **dict.fromkeys(keys)}
    config = source.corpus.config
    return {"format": config.format, **{key: config.summary.get(key) for key in keys}}


def _open_files(root: Node, lane: LaneSnapshot) -> Iterator[dict[str, object]]:
    for anchor in open_files(root, lane.position):
        yield {"file": anchor["file"], **{k: v for k, v in anchor["place"].items() if k in ("offset", "batch", "row")}}


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    step = "" if summary["step"] is None else f"step {summary['step']:,}, "
    yield step + "epoch {epoch}, {rows:,} rows, {share:.2%} read, world size {world_size}".format(**summary)
    if summary["bad_rows"] or summary["bad_files"]:
        yield f"skipped: {summary['bad_rows']:,} bad rows, and the rest of {summary['bad_files']:,} damaged files"
    if summary["excluded"]:
        yield f"excluded: {summary['excluded']:,} rows"
    for source in summary["sources"]:
        line = f"source: {source['format']}"
        if source["root"]:
            line += f", {source['count']:,} files, {source['bytes'] / 1e6:,.1f} MB in {source['root']}"
        if source["revision"]:
            line += f" at {source['revision']}"
        yield line
    for name, given in summary["mix"].items():
        yield "{name}: {rows:,} rows, {tokens:,} tokens, {epochs:.3f} epochs".format(name=name, **given)
    if summary["weights"]:
        yield f"weights that were set: {summary['weights']}"
    for name, seen in summary["seen"].items():
        rows = {key: "an unknown number of" if count is None else f"about {count:,}" for key, count in seen.items()}
        yield f"seen of {name}: {seen['share']:.2%}, {rows['seen_rows']} rows, and {rows['unseen_rows']} unseen"
    if summary["pack"]["packed"]:
        yield "tokens: " + ", ".join(f"{count:,} {name}" for name, count in summary["pack"].items())
    for lane in summary["lanes"]:
        yield f"lane {lane['lane']}: {lane['rows']:,} rows"
        for place in lane["open"]:
            yield f"  {place['file']}  " + ", ".join(f"{name} {at:,}" for name, at in place.items() if name != "file")


def _report_windows(state: State, files: WindowFiles) -> None:
    """They do not change the exit status, since the data fits without them."""
    held, names = state.get("windows", {}), window_names(state)
    lacking = [name for name in names if not (if_sound(name, held.get(name)) or if_sound(name, files.read(name)))]
    if lacking:
        print(
            f"{len(lacking):,} of {len(names):,} windows are missing or damaged in {files.folder}. A resume is exact, "
            "but decodes those gzip or zstd files from their start."
        )


def _verify(state: State, manifest: Mapping[str, str], store: Store) -> int:
    problems: list[str] = []
    unchecked, checked = [], 0
    root = saved_plan(state)
    opened = [anchor for lane in state["lanes"].values() for anchor in open_files(root, lane["position"])]
    for source in sources_in(root):
        files = source.corpus.config.summary if source.corpus else None
        if not files or not files["root"]:
            unchecked.append("a source that has no files")
            continue
        own = [anchor for anchor in opened if anchor["file"].startswith(files["root"])]
        if packed := files.get("list") or manifest.get(files["digest"]):
            shards = unpack(packed)
        else:
            shards = [Shard(anchor["file"].removeprefix(files["root"]), anchor["size"]) for anchor in own]
            unchecked.append(f"the files in {files['root']} that are not open, as this state has no list of them")
        problems += _differences(files, shards, own, store)
        checked += len(shards)
    for line in [*dict.fromkeys(problems), *(f"Not checked: {each}." for each in unchecked)]:
        print(line)
    if not problems:
        print(f"{checked:,} files fit the state.")
        return UNKNOWN if unchecked else FITS
    return CHANGED


def _differences(files: FileSummary, shards: list[Shard], opened: list[SpanAnchor], store: Store) -> Iterator[str]:
    root = files["root"]
    present = measure([root + shard.name for shard in shards], store)
    for shard in shards:
        url = root + shard.name
        size, tag, *_ = present.get(url, (None, "", None))
        if size != shard.size or shard.tag not in ("", short_tag(tag)):
            yield f"{change_of(url, shard.size, size)}."
            continue
        for mark in filter(None, (anchor["place"].get("mark") for anchor in opened if anchor["file"] == url)):
            try:
                File(Shard(shard.name, shard.size, url), store).verify(mark)
            except DataChangedError:
                yield f"{change_of(url, shard.size, size)}."


if __name__ == "__main__":
    sys.exit(main())
