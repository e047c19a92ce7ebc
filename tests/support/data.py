"""Real files in every format."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sysconfig
import tarfile
from functools import cache
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

FORMATS = ["jsonl", "txt", "csv", "parquet", "arrow", "feather.arrow", "tar"]
COMPRESSED = ["jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "jsonl.lz4", "txt.gz", "csv.gz", "csv.zst", "tar.gz"]
BUILDERS = {"jsonl": "json", "json": "json", "txt": "text", "tar": "webdataset"}
NEW_DATASETS = int(datasets.__version__.split(".")[0]) >= 5


def make_rows(count, start=0):
    return [{"id": i, "text": f"row {i} " + 'é, "x" ' * (i % 5) + "end"} for i in range(start, start + count)]


def large_rows(count, start=0):
    """Rows of 20 KB, which compression only halves."""
    rng = random.Random(start)
    return [{"id": i, "text": rng.randbytes(10_000).hex()} for i in range(start, start + count)]


@cache
def library_text():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(errors="replace") for path in files)


def text_rows(count, length=2000, start=0):
    """Rows of real text: stretches of Python's own library."""
    text, rng = library_text(), random.Random(start)
    for i in range(start, start + count):
        at = rng.randrange(len(text) - 2 * length)
        yield {"id": i, "text": text[at : at + rng.randint(length // 2, length * 3 // 2)]}


def compress(data, extension):
    if extension == "zst":
        import zstandard

        return zstandard.ZstdCompressor(write_checksum=True).compress(data)
    if extension == "lz4":
        import lz4.frame

        return lz4.frame.compress(data)
    return {"gz": lambda data: gzip.compress(data, 6, mtime=0), "bz2": bz2.compress, "xz": lzma.compress}[extension](
        data
    )


def encode(rows, kind, group=4, **options):
    base, _, extension = kind.rpartition(".")
    if extension in ("gz", "zst", "bz2", "xz", "lz4"):
        return compress(encode(rows, base), extension)
    if kind == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    if kind == "txt":
        return "".join(" ".join(row["text"].splitlines()) + "\n" for row in rows).encode()
    if kind == "csv":
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]) if rows else ["id", "text"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    sink = io.BytesIO()
    if kind == "tar":
        with tarfile.open(fileobj=sink, mode="w") as archive:
            for row in rows:
                for suffix, value in (("id", row["id"]), ("text", row["text"])):
                    info = tarfile.TarInfo(f"{row['id']:06d}.{suffix}")
                    info.size = len(data := str(value).encode())
                    archive.addfile(info, io.BytesIO(data))
        return sink.getvalue()
    table = pa.Table.from_pylist(rows) if rows else pa.Table.from_pylist(make_rows(1))[:0]
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=group, **options)
    else:
        with (pa.ipc.new_stream if kind == "arrow" else pa.ipc.new_file)(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=group)
    return sink.getvalue()


def write_shards(folder, kind, sizes, start=0, prefix="part", rows=make_rows, **options):
    """A file for each of `sizes`, with ids that run on from `start`."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, size in enumerate(sizes):
        path = folder / f"{prefix}-{number:03d}.{kind}"
        path.write_bytes(encode(list(rows(size, start=start)), kind, **options))
        paths.append(str(path))
        start += size
    return paths


def load(files, builder=None, **options):
    files = [str(file) for file in (files if isinstance(files, list) else [files])]
    if builder is None:
        known = ("jsonl", "json", "txt", "csv", "parquet", "arrow", "tar")
        kind = next(part for part in files[0].lower().rpartition("/")[2].split(".")[1:] if part in known)
        builder = BUILDERS.get(kind, kind)
    return datasets.load_dataset(builder, data_files=files, split="train", streaming=True, **options)


def ids(rows):
    return [int(row["id"]) if "id" in row else int(row["text"].split()[1]) for row in rows]


def batch_ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(lists):
    return [item for each in lists for item in each]


def through_json(state):
    return json.loads(json.dumps(state))
