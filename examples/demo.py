"""Shuffle, tokenize and pack in two workers, die by SIGKILL, resume, and check that no row was lost or repeated."""

import argparse
import glob
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from collections import Counter
from hashlib import blake2b
from itertools import islice
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import numpy as np
from datasets import load_dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs

BATCH, BUFFER, LENGTH = 100, 10_000, 2048
BUILDERS = {
    "jsonl": "json",
    "json": "json",
    "txt": "text",
    "csv": "csv",
    "parquet": "parquet",
    "arrow": "arrow",
    "tar": "webdataset",
}


def build_shards(folder, megabytes):
    """Two shards of passages from Python's own library."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [(path.name, path.read_text(errors="replace")) for path in sources]
    passages = [(name, text[at : at + 2000]) for name, text in texts for at in range(0, len(text), 2000)]
    number = 0
    for shard in range(2):
        with open(folder / f"python-{shard}.jsonl", "w") as file:
            while file.tell() < megabytes * 1e6 / 2:
                name, text = passages[number % len(passages)]
                print(json.dumps({"id": number, "file": name, "text": text}), file=file)
                number += 1
    return str(folder / "python-*.jsonl")


def open_dataset(options):
    pattern = os.path.join(options.dataset, "*") if os.path.isdir(options.dataset) else options.dataset
    files = [pattern] if "://" in pattern else sorted(glob.glob(pattern))
    kinds = [
        BUILDERS[part] for file in files[:1] for part in Path(file).name.lower().split(".")[1:] if part in BUILDERS
    ]
    if kinds:
        return load_dataset(kinds[0], data_files=pattern, split="train", streaming=True)
    return load_dataset(options.dataset, options.config, split=options.split, streaming=True)


def as_bytes(texts):
    """A tokenizer that needs no download."""
    return [np.frombuffer((text or "").encode(errors="replace"), np.uint8) for text in texts]


def has_text(dataset):
    return "text" in (dataset.column_names or next(iter(dataset)))


def pipeline(dataset, **options):
    """Data without a "text" column is only shuffled."""
    stream = rs.resumable(dataset, **options)
    if not has_text(dataset):
        return stream.shuffle(seed=0, buffer_size=BUFFER)
    return stream.select_columns("text").shuffle(seed=0, buffer_size=BUFFER).tokenize(as_bytes).pack(LENGTH)


def pipeline_of_datasets(dataset):
    def packed(batch):
        tokens = np.concatenate(as_bytes(batch["text"])).astype(np.int64)
        return {"input_ids": list(tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    if not has_text(dataset):
        return dataset.shuffle(seed=0, buffer_size=BUFFER)
    dataset = dataset.select_columns("text").shuffle(seed=0, buffer_size=BUFFER)
    return dataset.map(packed, batched=True, remove_columns="text")


def hashes(rows):
    def content(value):
        if isinstance(value, np.ndarray):
            return value.tobytes()
        return b"" if " at 0x" in repr(value)[-20:] else repr(value).encode()

    return [blake2b(b"".join(map(content, row.values())), digest_size=8).hexdigest() for row in rows]


def make_loader(stream, workers=2):
    return StatefulDataLoader(stream, batch_size=BATCH, num_workers=workers, collate_fn=hashes)


def job(options):
    """One life of the training job. It saves at `--save-at` and works on for five batches more, as a real one would."""
    checkpoint, loader = options.job / "checkpoint.json", make_loader(pipeline(open_dataset(options)))
    saved = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"seen": [], "data": {}}
    loader.load_state_dict(saved["data"])
    for batch in islice(loader, options.batches - len(saved["seen"])):
        saved["seen"].append(batch)
        if len(saved["seen"]) == options.save_at:
            checkpoint.write_text(json.dumps({**saved, "data": loader.state_dict()}))
        if not saved["data"] and len(saved["seen"]) == min(options.save_at + 5, options.batches):
            os.killpg(0, signal.SIGKILL)
    (options.job / "seen.json").write_text(json.dumps(saved["seen"]))
    stop(loader)


def stop(loader):
    loader._iterator._shutdown_workers()  # left to the garbage collector, this takes ten seconds


def resume_seconds(make_stream, batches):
    """Without workers, since `datasets` 5.2 fails to load the state of a shuffle into them."""
    first = make_loader(make_stream(), workers=0)
    for _ in islice(first, batches):
        pass
    state = first.state_dict()
    start, loader = time.perf_counter(), make_loader(make_stream(), workers=0)
    loader.load_state_dict(state)
    next(iter(loader), None)
    return time.perf_counter() - start


def main(options, folder):
    if not options.dataset:
        print(f"Writing {options.megabytes} MB of Python's library source as two JSONL shards.")
        options.dataset = build_shards(folder, options.megabytes)
    dataset = open_dataset(options)
    print(pipeline(dataset, lanes=2).explain(), "\n")
    unbroken = list(islice(loader := make_loader(pipeline(dataset)), options.batches))
    stop(loader)
    save_at = max(1, len(unbroken) * 9 // 10)
    command = [sys.executable, __file__, *sys.argv[1:], "--dataset", options.dataset, "--job", str(folder)]
    command += ["--batches", str(len(unbroken)), "--save-at", str(save_at)]
    if subprocess.run(command, start_new_session=True).returncode != -signal.SIGKILL:
        sys.exit("The first job ended before it could be killed.")
    print(f"The job saved at batch {save_at:,} of {len(unbroken):,}, worked on, and was killed with SIGKILL.")
    subprocess.run(command, check=True)
    seen = json.loads((folder / "seen.json").read_text())
    wanted, got = (Counter(row for batch in batches for row in batch) for batches in (unbroken, seen))
    print(f"A new process went on from the checkpoint: {got.total():,} rows in all, ", end="")
    print(f"{(wanted - got).total()} lost, {(got - wanted).total()} repeated, in the same order: {seen == unbroken}.\n")
    print("Time from loading the state to the first batch, in one process:")
    ours = resume_seconds(lambda: pipeline(dataset), save_at)
    print(f"  resumable_streams {ours:7.3f} s")
    theirs = resume_seconds(lambda: pipeline_of_datasets(dataset), save_at)
    print(f"  datasets          {theirs:7.3f} s   ({theirs / ours:.1f} times as long, and its shuffle buffer is lost)")
    sys.exit(seen != unbroken)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", help="a Hub name, or your own files as a folder, a pattern or a URL")
    parser.add_argument("--config", help="the Hub dataset's configuration")
    parser.add_argument("--split", default="train")
    parser.add_argument("--batches", type=int, default=2000, help=f"the most batches of {BATCH} rows to read")
    parser.add_argument("--megabytes", type=int, default=300, help="of the demo's own shards")
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--save-at", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(set_vital|This DataLoader will create)")
    if options.job:
        job(options)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(options, Path(scratch))
