"""JSON that is not one record a line, against the standard parser and `datasets`."""

import codecs
import gzip
import json
import random
from itertools import pairwise

import pytest
from datasets import Features, Value

import resumable_streams as rs
from resumable_streams.formats.base import Extent
from resumable_streams.formats.json.reader import JsonLines
from resumable_streams.formats.text import Text
from resumable_streams.storage.file import ReadAhead
from resumable_streams.storage.settings import Shard, Store
from resumable_streams.testing import assert_resumes
from tests.support.data import ids, load, make_rows

ROWS = [row | {"parts": [{"id": 100 + row["id"]}]} for row in make_rows(12)]
LAYOUTS = {
    "files joined by cat": lambda: "".join("\n".join(map(json.dumps, ROWS[at : at + 4])) for at in (0, 4, 8)),
    "all on one line": lambda: " ".join(map(json.dumps, ROWS)),
    "indented": lambda: "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines without indents": lambda: "\r\n".join(json.dumps(row, indent=0) for row in ROWS),
    "indented later": lambda: "\n".join(json.dumps(row, indent=2 if row["id"] % 3 else None) for row in ROWS),
    "commas first": lambda: "\n".join(json.dumps(row, separators=("\n,", "\n:")) for row in ROWS),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_rows_of_datasets_on_any_lanes_and_under_skip_and_take(tmp_path, small_reads, layout, name):
    data = LAYOUTS[layout]().encode()
    (path := tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    dataset = load(path)
    assert list(dataset) == ROWS
    small_reads(60)
    assert "REPLAYS" not in rs.resumable(dataset).explain()
    assert assert_resumes(lambda: rs.resumable(dataset)) == ROWS
    for lanes in (3, 50) if name.endswith("jsonl") else ():
        assert sorted(rs.resumable(dataset, lanes=lanes), key=lambda row: row["id"]) == ROWS
        for count in (3, 4, 5):
            assert sorted(ids(rs.resumable(dataset.skip(count).take(4), lanes=lanes))) == list(range(count, count + 4))


def test_byte_order_marks_that_cat_left_inside(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b"".join(codecs.BOM_UTF8 + b'{"id": %d}\n' % i for i in range(5)))
    for lanes in (1, 4):
        assert sorted(ids(rs.resumable(load(path, features=Features(id=Value("int64"))), lanes=lanes))) == [*range(5)]


def test_a_cut_inside_the_byte_order_mark_loses_no_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(codecs.BOM_UTF8 + b"row 0\nrow 1\n")
    assert sorted(ids(rs.resumable(load(path), lanes=15))) == [0, 1]


def random_file(rng, damaged):
    records = [
        {"id": i, "v": rng.choice([[], [{"id": -1}], {"a": {}}, "}\n{", "é,"])} for i in range(rng.randint(1, 8))
    ]
    text = rng.choice(["", "\n", "\ufeff"])
    for record in records:
        text += json.dumps(record, indent=rng.choice([None, None, 0, 2]), ensure_ascii=False)
        text += rng.choice(["\n", "\n", "\r\n", "\r", "", " ", "\n\n", "\n  ", "\n" * 70])
        if damaged and rng.random() < 0.3:
            text += "\n" + rng.choice(["junk", '{"id": "cut', ", 1]", '{"a":', "[1]"]) + "\n"
    return records, text.encode()


@pytest.mark.parametrize("damaged", [False, True])
def test_any_cuts_and_any_anchor_give_each_record_once(tmp_path, small_reads, damaged):
    reader = JsonLines(store=Store(), cast=None, documents=Text(store=Store(), cast=None), skip_bad=damaged)
    for seed in range(300):
        rng = random.Random(seed)
        records, data = random_file(rng, damaged)
        (path := tmp_path / "a.jsonl").write_bytes(data)
        shard = Shard("a.jsonl", len(data), str(path))
        small_reads(1 << 16)
        whole = list(reader.read(Extent(shard, 0, len(data)), None, ReadAhead()))
        expected = [row for block in whole for row in block.rows]
        assert damaged or expected == records, seed

        small_reads(rng.randint(1, 40))
        cuts = sorted({0, len(data), *rng.choices(range(len(data)), k=rng.randint(0, 9))})
        rows, bad = [], 0
        for piece in (Extent(shard, lo, hi) for lo, hi in pairwise(cuts)):
            blocks = list(reader.read(piece, None, ReadAhead()))
            rows += [row for block in blocks for row in block.rows]
            bad += sum(len(block.bad) for block in blocks)
            for number, block in enumerate(blocks):
                if block.anchor:
                    rest = [row for each in reader.read(piece, block.anchor, ReadAhead()) for row in each.rows]
                    assert rest == [row for each in blocks[number + 1 :] for row in each.rows], seed
        assert (rows, bad) == (expected, sum(len(block.bad) for block in whole)), seed


@pytest.mark.filterwarnings("ignore:.*more than 1%")
@pytest.mark.parametrize(("indent", "gap"), [(None, ""), (None, " "), (0, "\n"), (2, "\n")])
def test_a_damaged_record_costs_no_other_and_gives_no_row(tmp_path, indent, gap):
    records = [{"id": i, "parts": [{"id": -1}, {}, {"id": -2}], "text": "}{ }{}"} for i in range(9)]
    text = gap.join(json.dumps(record, indent=indent) for record in records)
    (path := tmp_path / "a.jsonl").write_text(text.replace('"id": 4', '"id": 4x'))
    dataset = load(path, features=Features(id=Value("int64")))
    for lanes in (1, 7):
        assert sorted(ids(rs.resumable(dataset, lanes=lanes, on_bad_row="skip"))) == [0, 1, 2, 3, 5, 6, 7, 8]
