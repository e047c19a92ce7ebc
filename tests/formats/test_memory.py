"""Files that are huge in a row, in their columns or after decoding are read in small parts, with few requests."""

import json
import random
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import resumable_streams as rs
from resumable_streams.formats.base import Extent
from resumable_streams.formats.parquet.reader import Parquet
from resumable_streams.storage.file import ReadAhead
from resumable_streams.storage.settings import Shard, Store
from tests.support.data import compress, load, text_rows, write_shards


def blocks_of(path, anchor=None, **options):
    reader = Parquet(store=Store(), cast=lambda table, _: table, **options)
    shard = Shard(path.name, path.stat().st_size, str(path))
    return (block for block in reader.read(Extent(shard, 0, shard.size), anchor, ReadAhead()) if block.rows)


def text(size, seed=0):
    return random.Random(seed).randbytes(size // 2).hex()


def write_huge_rows(path):
    table = pa.table({"text": [text(1_500_000, seed) for seed in range(20)]})
    pq.write_table(table, path, use_dictionary=False, write_batch_size=1, compression="none")


def write_repeats(path, values, indices, **options):
    column = pa.DictionaryArray.from_arrays(np.array(indices, np.int32), values)
    pq.write_table(pa.table({"text": column}), path, store_schema=False, **options)


def test_huge_rows_come_a_few_at_a_time(tmp_path):
    write_huge_rows(path := tmp_path / "a.parquet")
    assert [len(block.rows) for block in blocks_of(path)] == [2] * 10
    assert len(next(blocks_of(path, rules=1, skip_bad=True)).rows) == 16  # format 1 must lose the same rows at damage


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "lz4"])
@pytest.mark.parametrize(("others", "most"), [(0, 4 << 20), (1000, 33 << 20)])
def test_a_dictionary_expands_a_little_at_a_time(tmp_path, compression, others, most):
    values, path = [text(250_000), *map(str, range(others))], tmp_path / "a.parquet"
    write_repeats(path, values, [0] * 4000 + list(range(others + 1)), compression=compression)
    rows = next(blocks_of(path)).rows
    assert 1 << 20 < sum(len(row["text"]) for row in rows) <= most


def test_an_open_file_with_small_groups_holds_little_more_than_one_of_them(tmp_path):
    pq.write_table(pa.table({"text": [text(2000, seed) for seed in range(1000)]}), path := tmp_path / "a.parquet")
    before, blocks = pa.total_allocated_bytes(), blocks_of(path)
    assert next(blocks).anchor and pa.total_allocated_bytes() - before < 2 * 2_000_000


def test_a_run_of_equal_numbers_expands_a_little_at_a_time(tmp_path):
    lists = pa.FixedSizeListArray.from_arrays(np.zeros(4_000_000, np.int64), 10_000)
    pq.write_table(pa.table({"values": lists}), path := tmp_path / "a.parquet")
    assert len(next(blocks_of(path)).rows) * 80_000 <= 4 << 20


@pytest.mark.parametrize("streamed", [False, True])
def test_a_resume_cuts_tables_where_an_unbroken_run_does(tmp_path, monkeypatch, streamed):
    values, path = [text(30_000, seed) for seed in range(5)], tmp_path / "a.parquet"
    write_repeats(path, values, [n % 5 for n in range(1000)], data_page_size=16, write_batch_size=50)
    unbroken = [block.anchor for block in blocks_of(path)]
    if streamed:
        monkeypatch.setattr("resumable_streams.formats.parquet.row_groups._SMALL_GROUP", 0)
        monkeypatch.setattr("resumable_streams.formats.parquet.row_groups._WORTH_SEEKING", 0)
    edges = [anchor["row"] for anchor in unbroken[:-1]]
    assert len(edges) > 5
    for row in (edges[0], edges[2] + 7, edges[4] - 1):
        resumed = [block.anchor for block in blocks_of(path, {**unbroken[0], "row": row})]
        assert [anchor["row"] for anchor in resumed[:-1]] == [edge for edge in edges if edge > row]


@pytest.mark.parametrize("indexed", [False, True])
def test_many_columns_take_few_requests_and_no_more_tables(server, indexed):
    values, path = np.random.default_rng(0).random((1500, 300)), server.root / "a.parquet"
    pq.write_table(pa.table({f"c{n}": column for n, column in enumerate(values)}), path, write_page_index=indexed)
    shard, reader = Shard("a", path.stat().st_size, *server.urls([path])), Parquet(store=Store(), cast=None)
    blocks = [block.rows for block in reader.read(Extent(shard, 0, shard.size), None, ReadAhead()) if block.rows]
    assert np.array_equal([list(row.values()) for rows in blocks for row in rows], values.T)
    assert len(server.requests) < 10 and len(blocks) == 2


def test_lanes_that_enter_one_group_read_each_page_header_once(server):
    options = {"group": 10**6, "write_batch_size": 16, "data_page_size": 100_000, "compression": "none"}
    paths = write_shards(server.root, "parquet", [6000], rows=text_rows, **options)
    stream = rs.resumable(load(server.urls(paths)), lanes=8)
    server.settle(), server.reset()
    assert list(islice(stream, 8)) == list(islice(rs.resumable(load(paths), lanes=8), 8))
    spans = [tuple(map(int, wanted.removeprefix("bytes=").split("-"))) for _, _, wanted in server.requests]
    headers = [start for start, last in spans if last + 1 - start == 12 << 10]
    assert len(headers) == len(set(headers)) > 50


@pytest.mark.parametrize("extension", ["", "zst", "gz"])
def test_a_json_array_beyond_the_limit_is_refused_before_it_is_parsed(tmp_path, extension):
    data = json.dumps([{"text": "x" * 1000}] * 1000).encode()
    path = tmp_path / f"a.json.{extension}".rstrip(".")
    path.write_bytes(compress(data, extension) if extension else data)
    dataset = load(path, features=datasets.Features(text=datasets.Value("string")))
    with pytest.warns(rs.ResumableWarning, match="Exact, but not immediate"):
        assert len(list(rs.resumable(dataset, limits=rs.Limits(document_bytes=len(data))))) == 1000
        with pytest.raises(rs.LimitError, match=r"a\.json.*JSON Lines, or pass limits=Limits\(document_bytes="):
            list(rs.resumable(dataset, limits=rs.Limits(document_bytes=len(data) - 1), on_bad_row="skip"))


def test_json_rows_of_many_megabytes_have_one_schema(tmp_path):
    rows = [{"id": number, "text": text(5_000_000, number)} for number in range(3)]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert list(rs.resumable(load(path))) == rows  # a warning would be an error here
