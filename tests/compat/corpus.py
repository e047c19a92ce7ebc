"""How the files in fixtures/corpus were made. Saved states hold their hashes, so they are never made again."""

import io
import json
import random
import zipfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from tests.support.data import compress, encode, make_rows, write_shards


def write_corpus(root):
    def write(name, data):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)

    write_shards(root / "plain", "jsonl", [14, 9, 20, 11, 16])
    write_shards(root / "other", "parquet", [17, 23], start=100)
    write_shards(root / "third", "jsonl", [12], start=200)
    write_shards(root / "gzip", "jsonl.gz", [30], start=300)
    write_shards(root / "csv", "csv", [15, 18], start=400)
    for day in range(4):
        write_shards(root / "days" / f"day={day:02d}", "jsonl", [8], start=8 * day)
    write("long/part-000.jsonl", encode([{"id": 500 + i, "text": "long " * 60} for i in range(10)], "jsonl"))

    lines = encode(make_rows(40), "jsonl")
    write("zstd/part-000.jsonl.zst", compress(lines, "zst"))
    frames = encode(make_rows(40, 40), "jsonl")
    write("zstd/part-001.jsonl.zst", b"".join(compress(frames[at : at + 300], "zst") for at in range(0, 2400, 300)))

    # Large enough for a resume to enter the row group at a page.
    table = pa.Table.from_pylist([{"id": i, "text": f"{i:04d}" * 2500} for i in range(320)])
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "write_batch_size": 4}
    pq.write_table(table, sink := io.BytesIO(), data_page_size=100_000, **options)
    write("pages/part-000.parquet", sink.getvalue())

    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for number in range(2):
            archive.writestr(f"{number}.jsonl", encode(make_rows(15, 15 * number), "jsonl"))
    write("archive/part-000.jsonl.zip", sink.getvalue())
    write("array/part-000.json", json.dumps(make_rows(30)).encode())

    def dirty(number):
        row = make_rows(1, number)[0] | {"meta": {"a": number}}
        odd = {
            1: json.dumps(row | {"late": 1}),
            3: json.dumps(row | {"meta": {"a": 1, "b": 2}}),
            5: json.dumps(row | {"text": number}),
            6: json.dumps(row | {"meta": {"a": "x"}}),
            8: json.dumps(row) + json.dumps(row | {"id": 1000 + number}),
            9: json.dumps(row)[:-5],
            11: json.dumps(row | {"meta": {"a": "7"}}),
            12: json.dumps(row, indent=1),
        }
        return odd.get(number % 14, json.dumps(row)) + "\n"

    write("dirty/part-000.jsonl", encode([row | {"meta": {"a": 0}} for row in make_rows(14)], "jsonl"))
    write("dirty/part-001.jsonl", "".join(map(dirty, range(14, 70))).encode())
    write("dirty/part-000.csv", encode(make_rows(20), "csv") + b"20,a,b\n" + encode(make_rows(9, 21), "csv")[8:])
    write("dirty/part-001.csv", b"id,text\n" + b"".join(b"r%d,%d,x\n" % (i, i) for i in range(30, 40)))
    write("dirty/part-002.csv", encode(make_rows(10, 40), "csv"))
    write("dirty/part-000.parquet", encode(make_rows(20), "parquet"))
    write("dirty/part-001.parquet", encode([row | {"late": 1} for row in make_rows(10, 20)], "parquet"))
    write("dirty/part-002.parquet", encode([row | {"text": 5} for row in make_rows(10, 30)], "parquet"))
    write("dirty/part-003.parquet", encode(make_rows(10, 40), "parquet")[:-20])
    write("dirty/part-004.parquet", encode(make_rows(10, 50), "parquet"))
    write("dirty/part-000.tar", encode(make_rows(8), "tar"))
    write("dirty/part-001.tar", encode(make_rows(8, 8), "tar")[: 8 * 4 * 512])
    write("dirty/part-002.tar", encode(make_rows(8, 16), "tar"))


def write_files_with_windows(root):
    """One gzip member and one zstd frame, each in blocks of 40 rows, so that there are many places to restart."""
    rng = random.Random(0)
    words = [rng.randbytes(16).hex() for _ in range(100)]
    rows = [{"id": 1000 + i, "text": " ".join(rng.choices(words, k=16))} for i in range(1600)]
    blocks = [encode(rows[at : at + 40], "jsonl") for at in range(0, len(rows), 40)]
    small_window = zstandard.ZstdCompressionParameters.from_level(3, window_log=17, write_checksum=True)
    zstd = zstandard.ZstdCompressor(compression_params=small_window).compressobj()
    (root / "windows").mkdir()
    for name, packer, end_of_block, own in (
        ("part-000.jsonl.gz", zlib.compressobj(wbits=31), zlib.Z_BLOCK, blocks[:20]),
        ("part-001.jsonl.zst", zstd, zstandard.COMPRESSOBJ_FLUSH_BLOCK, blocks[20:]),
    ):
        data = b"".join(packer.compress(block) + packer.flush(end_of_block) for block in own)
        (root / "windows" / name).write_bytes(data + packer.flush())
