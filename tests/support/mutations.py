"""Seeded damage to a file of each kind, and what a stream must then do.

A long run: python -m tests.support.mutations --seconds 600. One case again: --kind NAME --seed N.
"""

import argparse
import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import random
import re
import sys
import tarfile
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lz4.frame
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import resumable_streams as rs
from tests.support.data import compress, encode, load, text_rows, through_json
from tests.support.server import FileServer

MOST_SECONDS, MOST_MEGABYTES = 10, 300  # of processor time and of new memory, for all the runs of one case
PAGE_ROWS = 16
ANY = sys.maxsize
_OTHER_IDS = 100_000  # the sound files' rows start here

# Small files then take the paths of large ones: page seeks, many tables and reads, restarts inside gzip.
SCALED_DOWN = {
    "formats.parquet.row_groups._SMALL_GROUP": 0,
    "formats.parquet.row_groups._WORTH_SEEKING": 0,
    "formats.parquet.row_groups._BATCH_BYTES": 2000,
    "formats.parquet.row_groups.FIRST_READ": 700,
    "formats.arrow.reader._SLICE": 1000,
    "storage.chunks.CHUNK": 4096,
    "storage.compression.gzip.CHECKPOINT_EVERY": 12_000,
}


def plain_rows(number, start):
    return [{"id": i, "text": f'row {i}, é "x" ' + "word " * (i % 7) + "end"} for i in range(start, start + number)]


def rich_rows(number, start):
    return [
        row | {"kind": None if i % 5 == 0 else f"k{i % 3}", "tokens": [i] * (i % 4), "meta": {"a": i, "b": str(i)}}
        for i, row in enumerate(plain_rows(number, start), start)
    ]


def long_rows(number, start):
    return list(text_rows(number, 1200, start))


def write_parquet(rows, group, version="1.0", **options):
    sizes = {"data_page_size": 1, "write_batch_size": PAGE_ROWS, "use_dictionary": ["kind"]}
    return encode(rows, "parquet", group, data_page_version=version, **sizes, **options)


def write_arrow(rows, new, compression=None):
    table = pa.Table.from_pylist(rows)
    table = table.set_column(2, "kind", table["kind"].dictionary_encode())
    with new(sink := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=PAGE_ROWS)
    return sink.getvalue()


def write_frames(rows, extension, size):
    data = encode(rows, "jsonl")
    return b"".join(compress(data[at : at + size], extension) for at in range(0, len(data), size))


# The independent readers give the rows that they can, and None for each row or part that they refuse.


def read_parquet(data):
    file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    for group in range(file.num_row_groups):
        try:
            yield from file.read_row_group(group, use_threads=False).to_pylist()
        except (pa.ArrowException, OSError, ValueError):
            yield None


def read_arrow(data):
    if data.startswith(b"ARROW1"):
        file = pa.ipc.open_file(data)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pa.ipc.open_stream(data)
    for batch in batches:
        batch.validate(full=True)
        yield from batch.to_pylist()


def read_tar(data):
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for _, members in groupby(archive, lambda member: member.name.partition(".")[0]):
            texts = {member.name.partition(".")[2]: archive.extractfile(member).read().decode() for member in members}
            yield {"id": int(texts["id"]), "text": texts["text"]}


def read_jsonl(data):
    for line in filter(bytes.strip, data.splitlines()):
        try:
            yield json.loads(line.decode())
        except ValueError:
            yield None


def read_text(data):
    for line in data.splitlines():
        try:
            yield {"text": line.decode()}
        except ValueError:
            yield None


def read_csv(data):
    for row in csv.DictReader(io.StringIO(data.decode(), newline="")):
        yield row | {"id": int(row["id"])} if re.fullmatch(r"-?\d+", row.get("id", "")) else row


def zstd_decompress(data):
    parts = []
    while data:
        parts.append((frame := zstandard.ZstdDecompressor().decompressobj()).decompress(data))
        if not frame.eof:
            raise EOFError
        data = frame.unused_data
    return b"".join(parts)


def after(decompress, read):
    return lambda data: read(decompress(data))


class Kind(NamedTuple):
    extension: str
    write: Callable
    read: Callable
    rows: Callable = plain_rows
    size: int = 96
    most_wrong: int = 0
    """How many changed rows may come before an error, beyond those that the independent reader gives too."""
    by_lines: bool = False
    """Whether the damage may only cost the rows that it touches."""


def parquet_kind(group, most_wrong=2 * PAGE_ROWS, **options):
    return Kind("parquet", partial(write_parquet, group=group, **options), read_parquet, rich_rows, 96, most_wrong)


def arrow_kind(new, compression=None):
    return Kind("arrow", partial(write_arrow, new=new, compression=compression), read_arrow, rich_rows, 96, PAGE_ROWS)


def compressed_kind(extension, decompress, frame=3000, rows=plain_rows, size=96):
    # A checksum comes after the rows that it covers, so any of those may have changed.
    write = partial(write_frames, extension=extension, size=frame)
    return Kind(f"jsonl.{extension}", write, after(decompress, read_jsonl), rows, size, ANY)


KINDS = {
    "parquet": parquet_kind(40, compression="none"),
    "parquet-checksums": parquet_kind(40, most_wrong=0, write_page_checksum=True),
    "parquet-index": parquet_kind(96, compression="none", write_page_index=True),
    "parquet-v2": parquet_kind(96, 0, write_page_index=True, write_page_checksum=True, version="2.0"),
    "parquet-v2-plain": parquet_kind(40, compression="none", version="2.0"),
    "arrow-stream": arrow_kind(pa.ipc.new_stream),
    "arrow-file": arrow_kind(pa.ipc.new_file),
    "arrow-zstd": arrow_kind(pa.ipc.new_stream, "zstd"),
    "tar": Kind("tar", partial(encode, kind="tar"), read_tar, size=24, most_wrong=1),
    "tar-gzip": Kind("tar.gz", partial(encode, kind="tar.gz"), after(gzip.decompress, read_tar), long_rows, 24, ANY),
    "gzip-restarts": compressed_kind("gz", gzip.decompress, ANY, long_rows, 400),
    "gzip-members": compressed_kind("gz", gzip.decompress),
    "zstd": compressed_kind("zst", zstd_decompress),
    "bz2": compressed_kind("bz2", bz2.decompress),
    "xz": compressed_kind("xz", lzma.decompress),
    "lz4": compressed_kind("lz4", lambda data: lz4.frame.open(io.BytesIO(data)).read()),
    "jsonl": Kind("jsonl", partial(encode, kind="jsonl"), read_jsonl, by_lines=True),
    "text": Kind("txt", partial(encode, kind="txt"), read_text, by_lines=True),
    "csv": Kind("csv", partial(encode, kind="csv"), read_csv, most_wrong=4, by_lines=True),
}


class Mutation(NamedTuple):
    how: str
    start: int
    stop: int
    new: bytes

    def __call__(self, data):
        return data[: self.start] + self.new + data[self.stop :]


def choose_mutation(rng, data):
    edge = min(len(data) - 1, int(rng.expovariate(1 / 400)))  # headers and footers lie near the ends
    start = rng.choice([edge, len(data) - 1 - edge, *[rng.randrange(len(data))] * 3])
    stop = min(len(data), start + int(2 ** rng.uniform(0, 10)))
    flip = Mutation("flip", start, start + 1, bytes([data[start] ^ 1 << rng.randrange(8)]))
    return rng.choice(
        [
            *[flip] * 5,
            Mutation("cut", start, len(data), b""),
            Mutation("zeroed tail", start, len(data), bytes(len(data) - start)),
            Mutation("zeros", start, stop, bytes(stop - start)),
            Mutation("junk", start, stop, rng.randbytes(stop - start)),
            Mutation("insertion", start, start, rng.randbytes(stop - start)),
        ]
    )


def key_of(row):
    """A row as text, without nulls and without the columns that tar adds."""

    def without_nulls(value):
        if not isinstance(value, dict):
            return value
        items = (
            (name, item) for name, item in value.items() if item is not None and name not in ("__key__", "__url__")
        )
        return sorted((str(name), without_nulls(item)) for name, item in items)

    return repr(without_nulls(row))


def independent_rows(kind, data):
    """The rows that the independent reader gives, and whether it took the whole file."""
    rows = []
    try:
        rows.extend(kind.read(data))
    except Exception:  # each library has errors of its own
        rows.append(None)
    return Counter(key_of(row) for row in rows if row is not None), None not in rows


class Run(NamedTuple):
    rows: list
    error: rs.BadDataError | None
    skipped: tuple
    states: dict


def run(stream, stops=()):
    rows, states, error = [], {}, None
    try:
        for row in stream:
            rows.append(key_of(row))
            if len(rows) in stops:
                states[len(rows)] = through_json(stream.state_dict())
    except rs.BadDataError as raised:
        error = raised
    return Run(rows, error, (stream.progress().bad_rows, stream.progress().bad_files), states)


def _megabytes(field):
    status = Path("/proc/self/status")
    return int(re.search(rf"{field}:\s*(\d+)", status.read_text())[1]) / 1000 if status.exists() else 0


class Outcome(NamedTuple):
    name: str
    seconds: float
    megabytes: float


class Bench:
    """A sound file, the victim, and another sound file."""

    def __init__(self, name, server):
        self.name, self.kind = name, (kind := KINDS[name])
        paths = [server.root / f"{name}-{number}.{kind.extension}" for number in range(3)]
        for path, (size, start) in zip(paths, [(6, _OTHER_IDS), (kind.size, 0), (6, 2 * _OTHER_IDS)]):
            path.write_bytes(kind.write(kind.rows(size, start)))
        self.victim, self.sound = paths[1], paths[1].read_bytes()
        self.original = independent_rows(kind, self.sound)[0]
        self.others = sum((independent_rows(kind, path.read_bytes())[0] for path in paths[::2]), Counter())
        assert self.original.total() == kind.size and self.others.total() == 12
        self.local, self.remote = load(paths), load(server.urls(paths))

    def check(self, seed):
        rng = random.Random(f"{self.name} {seed}")
        mutation, lanes, remote = choose_mutation(rng, self.sound), rng.choice([1, 3]), rng.random() < 0.15
        scaled = rng.random() < 0.7
        self.victim.write_bytes(data := mutation(self.sound))
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak of this process's memory
        memory, began = _megabytes("VmHWM"), time.process_time()
        try:
            with ExitStack() as stack:
                for name, value in SCALED_DOWN.items() if scaled else ():
                    stack.enter_context(mock.patch(f"resumable_streams.{name}", value))
                skipping = self._check_runs(
                    rng, partial(rs.resumable, self.remote if remote else self.local, lanes=lanes)
                )
            seconds, megabytes = time.process_time() - began, _megabytes("VmHWM") - memory
            assert seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES, (seconds, megabytes)
            return Outcome(self._check_rows(skipping, mutation, data, remote), seconds, megabytes)
        except Exception as error:
            case = (
                f"{mutation.how} of {mutation.start}:{mutation.stop} in {len(self.sound)}, {lanes=} {remote=} {scaled=}"
            )
            raise AssertionError(f"--kind {self.name} --seed {seed} ({case}): {error!r:.600}") from error

    def _check_runs(self, rng, make):
        strict_stream = make()
        strict = run(strict_stream)
        # Stops just before the damage are where a resume may lose other rows than the unbroken run.
        stops = {rng.randint(1, self.kind.size), max(1, len(strict.rows) - int(2 ** rng.uniform(0, 6)) + 1)}
        skipping = run(make(on_bad_row="skip"), stops)
        assert skipping.error is None, f"not skipped: {skipping.error}"
        assert strict.rows == skipping.rows[: len(strict.rows)], "other rows with skip than without"
        assert bool(strict.error) == any(skipping.skipped), f"{strict.error}, but skipped {skipping.skipped}"
        states = skipping.states
        if strict.error:
            assert strict.error.file.endswith(self.victim.name) and self.victim.name in str(strict.error)
            states[len(strict.rows)] = through_json(strict_stream.state_dict())
        else:
            assert strict.rows == skipping.rows
        for stop, state in states.items():
            (stream := make(on_bad_row="skip")).load_state_dict(state)
            resumed = run(stream)
            rest = skipping.rows[stop:]
            assert resumed.rows == rest, f"a resume at {stop} gives {len(resumed.rows)} rows, not these {len(rest)}"
            assert (resumed.error, resumed.skipped) == (None, skipping.skipped), f"a resume at {stop} counts otherwise"
        return skipping

    def _check_rows(self, skipping, mutation, data, remote):
        rows = Counter(skipping.rows)
        assert not self.others - rows, "rows of the sound files are lost"
        rows -= self.others
        if rows == self.original:
            return "right rows, damage reported" if any(skipping.skipped) else "right rows"
        independent, whole = independent_rows(self.kind, data)
        wrong, lost = rows - self.original, self.original - rows
        if self.kind.by_lines:
            touched = 2 + max(
                len(re.findall(rb"[\r\n]", part)) for part in (self.sound[mutation.start : mutation.stop], mutation.new)
            )
            if wrong.total() <= touched and lost.total() <= touched and not (independent & lost):
                return "damage reported" if any(skipping.skipped) else "unseen, within the touched lines"
        if not any(skipping.skipped):
            assert whole and rows == independent, f"silent: {lost.total()} lost, wrong {list(wrong)[:2]}, {whole=}"
            return "unseen, as by the independent reader"
        # Without an index, a remote chunk's counts are known only at its end.
        late = remote and self.name in ("parquet", "parquet-checksums")
        unexplained = wrong - independent
        assert late or unexplained.total() <= self.kind.most_wrong, (
            f"{unexplained.total()} wrong: {list(unexplained)[:2]}"
        )
        return "damage reported"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0, help="go on with the following seeds for this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", choices=KINDS, action="append")
    options = parser.parse_args()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore", rs.ResumableWarning)
    outcomes = {name: [] for name in options.kind or KINDS}
    with tempfile.TemporaryDirectory() as folder, FileServer(folder) as server:
        benches, deadline = [Bench(name, server) for name in outcomes], time.monotonic() + options.seconds
        for seed in count(options.seed):
            for bench in benches:
                try:
                    outcomes[bench.name].append(bench.check(seed))
                except AssertionError as error:
                    print(error, flush=True)
                    outcomes[bench.name].append(Outcome("FAILED", 0, 0))
            if time.monotonic() > deadline:
                break
    for name, found in outcomes.items():
        worst = f"at worst {max(o.seconds for o in found):.2f} s and {max(o.megabytes for o in found):.0f} MB"
        print(f"{name}: {len(found)} cases, {worst}; {dict(Counter(outcome.name for outcome in found))}")
    return any(outcome.name == "FAILED" for found in outcomes.values() for outcome in found)


if __name__ == "__main__":
    sys.exit(main())
