"""Our cutting of lines, CSV records and tar members, against Python's own modules, with tiny reads."""

import csv
import io
import random
import tarfile
from itertools import pairwise

import pytest

from resumable_streams.formats.base import Extent
from resumable_streams.formats.csv.records import record_blocks, record_pattern
from resumable_streams.formats.tar.members import Archive
from resumable_streams.formats.text import Text
from resumable_streams.storage.file import File, ReadAhead
from resumable_streams.storage.settings import Shard, Store
from resumable_streams.storage.stream import ByteStream


@pytest.fixture
def shard_of(tmp_path):
    def write(data):
        (path := tmp_path / "data").write_bytes(data)
        return Shard("data", len(data), str(path))

    return write


def stream_of(shard, offset=0):
    return ByteStream(File(shard, Store()), {"offset": offset}, shard.size)


def test_lines(shard_of, small_reads):
    for seed in range(600):
        rng = random.Random(seed)
        small_reads(rng.randint(1, 9))
        data = "".join(rng.choices(["a", "é", "\n", "\r", "\r\n", "\u2028", " "], k=rng.randint(1, 30))).encode()
        expected = [{"text": line.removesuffix("\n")} for line in io.TextIOWrapper(io.BytesIO(data), "utf-8")]
        shard, reader = shard_of(data), Text(store=Store(), cast=None)
        cuts = sorted({0, len(data), *rng.choices(range(len(data)), k=rng.randint(0, 9))})
        rows = []
        for piece in (Extent(shard, lo, hi) for lo, hi in pairwise(cuts)):
            blocks = list(reader.read(piece, None, ReadAhead()))
            rows += [row for block in blocks for row in block.rows]
            for number, block in enumerate(blocks):
                if block.anchor:
                    rest = [row for each in reader.read(piece, block.anchor, ReadAhead()) for row in each.rows]
                    assert rest == [row for each in blocks[number + 1 :] for row in each.rows], seed
        assert rows == expected, seed


def test_csv_records(shard_of, small_reads):
    pattern = record_pattern(",", '"', None, doubled=True, spaces=False)
    for seed in range(600):
        rng = random.Random(seed)
        small_reads(rng.randint(1, 9))

        def field(rng=rng):
            if rng.random() < 0.5:
                return "".join(["x", *rng.choices('a" é', k=rng.randint(0, 4))])
            return '"' + "".join(rng.choices(["a", '""', ",", "\n", "\r\n", "\r"], k=rng.randint(0, 5))) + '"'

        lines = [
            ",".join(field() for _ in range(rng.randint(1, 3))) + rng.choice(["\n", "\r\n", "\r"]) for _ in range(6)
        ]
        text = "".join(lines)[: -1 if rng.random() < 0.3 else None]
        records = [
            record for _, block, _, _ in record_blocks(stream_of(shard_of(text.encode())), pattern) for record in block
        ]
        parsed = [list(csv.reader(io.StringIO(record.decode(), newline=""))) for record in records]
        assert parsed == [[row] for row in csv.reader(io.StringIO(text, newline=""))], seed


def test_tar_members(shard_of, small_reads):
    for seed in range(30):
        rng, sink = random.Random(seed), io.BytesIO()
        small_reads(rng.choice([100, 512, 700]))
        with tarfile.open(
            fileobj=sink, mode="w", format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
        ) as archive:
            for number in range(rng.randint(0, 6)):
                info = tarfile.TarInfo(f"{'é' * rng.choice([0, 3, 150])}{number}.bin")
                info.type, info.size = rng.choice(
                    [(tarfile.DIRTYPE, 0), *[(tarfile.REGTYPE, n) for n in (0, 5, 512, 1300)]]
                )
                archive.addfile(info, io.BytesIO(rng.randbytes(info.size)))
        with tarfile.open(fileobj=io.BytesIO(sink.getvalue())) as archive:
            expected = [(each.offset, each.name, archive.extractfile(each).read()) for each in archive if each.isreg()]
        shard = shard_of(sink.getvalue())
        assert list(Archive(stream_of(shard))) == expected
        for number, (offset, _, _) in enumerate(expected):
            assert list(Archive(stream_of(shard, offset))) == expected[number:]
