"""A shuffle by slices: its order by plain counts, and what it fetches."""

import json
import logging
import os
import re
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import resumable_streams as rs
from resumable_streams.core.shuffling import Shuffling
from resumable_streams.formats.base import Shape
from resumable_streams.ledger.turns import Hand, Order
from resumable_streams.randomness import spread
from resumable_streams.sources.files.slicing import slice_size
from resumable_streams.testing import assert_resumes
from tests.support.data import NEW_DATASETS, ids, load, text_rows, write_shards
from tests.support.hub import COMMIT, REPO
from tests.support.marks import skips_over_1_percent

SLICED = ["jsonl", "txt", "parquet", "feather.arrow"]


def distance(found, part_of, parts):
    """From equal shares of all parts: 0 is the same, and 1 has nothing in common."""
    shares = np.bincount([part_of(row) for row in found], minlength=parts) / len(found)
    return abs(shares - 1 / parts).sum() / 2


@pytest.mark.parametrize("count", [1, 2, 7, 100, 1025])
def test_the_order_has_each_cell_once_on_each_lap_and_a_hand_keeps_its_cells(count):
    assert sorted(spread(5, turn, count) for turn in range(count)) == list(range(count))

    def cells(number, lap):
        hand = Hand(order=Order(key=5, count=3 * count, size=1, layout="", lap=lap), lanes=3, number=number)
        return [hand.order.cell(hand.turn(index)) for index in range(hand.length)]

    assert sorted(cell for number in range(3) for cell in cells(number, None)) == list(range(3 * count))
    assert sorted(cells(1, (12345, 3))) == sorted(cells(1, None))
    assert count < 7 or cells(1, (12345, 3)) != cells(1, None)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("kind", SLICED)
def test_each_row_comes_once_and_resumes_exactly(tmp_path, kind, lanes):
    dataset = load(write_shards(tmp_path, kind, [130, 1, 0, 45, 7, 200], group=9))
    found = assert_resumes(
        lambda: rs.resumable(dataset, lanes=lanes).shuffle(1, buffer_size=25), stops=[1, 30, 200, 380]
    )
    assert sorted(ids(found)) == list(range(383))


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("kind", SLICED)
def test_each_tenth_of_an_epoch_has_all_files_and_all_parts_of_them(tmp_path, kind, lanes):
    dataset = load(write_shards(tmp_path, kind, [1000] * 8, start=10_000, group=10))
    found = np.array(ids(rs.resumable(dataset, lanes=lanes).shuffle(0, buffer_size=160))) - 10_000
    for tenth in np.array_split(found, 10):
        assert distance(tenth, lambda row: row // 1000, 8) < 0.2
        assert distance(tenth, lambda row: row % 1000 // 250, 4) < 0.25
    whole_files = np.array(ids(rs.resumable(dataset, lanes=lanes).shuffle(0, buffer_size=160, slice_bytes=0))) - 10_000
    assert distance(whole_files[:800], lambda row: row % 1000 // 250, 4) > 0.4


def test_the_order_is_the_same_for_any_size_of_reads_and_any_place(tmp_path, server, small_reads):
    paths = write_shards(tmp_path, "jsonl", [150] * 3, rows=lambda count, start: text_rows(count, 300, start))

    def order(files):
        return ids(rs.resumable(load(files), lanes=2).shuffle(0, buffer_size=40, slice_bytes=5000))

    expected = order(paths)
    small_reads(700)
    assert order(paths) == order(server.urls(paths)) == expected


def test_each_lap_and_epoch_has_another_order_of_slices(tmp_path):
    stream = rs.resumable(load(write_shards(tmp_path, "jsonl", [400] * 2)), lanes=4).shuffle(0, buffer_size=1).repeat(3)
    laps = np.array_split(ids(stream), 3)
    stream.set_epoch(1)
    heads = [{*lap[:100]} for lap in (*laps, ids(islice(stream, 100)))]
    assert Counter(np.concatenate(laps).tolist()) == dict.fromkeys(range(800), 3)
    assert all(len(one & other) < 60 for number, one in enumerate(heads) for other in heads[:number])


def test_a_row_group_that_is_far_larger_than_a_slice_does_not_come_all_at_once(tmp_path):
    paths = write_shards(tmp_path, "parquet", [3000] * 3, group=30, compression="none")
    paths += write_shards(tmp_path, "parquet", [1500], 10**6, "z", group=1500, compression="none")
    found = ids(rs.resumable(load(paths)).shuffle(0, buffer_size=100, slice_bytes=1000))
    assert len(set(found)) == 10_500
    assert max(sum(row >= 10**6 for row in found[at : at + 100]) for at in range(0, 10_000, 100)) < 60


@pytest.mark.skipif(not NEW_DATASETS, reason="needs reshard()")
def test_reshard_makes_each_row_group_a_slice(tmp_path):
    dataset = load(write_shards(tmp_path, "parquet", [5000] * 2, group=10))
    counts = [
        re.search(r"([\d,]+) slices", rs.resumable(each.shuffle(seed=0)).explain())[1]
        for each in (dataset.reshard(), dataset)
    ]
    assert [int(count.replace(",", "")) for count in counts] == pytest.approx([1000, 200], rel=0.02)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "feather.arrow"])
def test_an_epoch_fetches_little_more_than_the_corpus_in_about_a_request_a_slice(tmp_path, server, kind):
    paths = write_shards(tmp_path, kind, [1500] * 4, rows=text_rows, group=50)
    stream = rs.resumable(load(server.urls(paths))).shuffle(0, slice_bytes=(size := 100_000))
    stream.explain(), server.settle(), server.reset()
    assert len(set(ids(stream))) == 6000
    corpus = sum(map(os.path.getsize, paths))
    assert server.settle() < 1.15 * corpus and len(server.requests) < 1.2 * corpus / size + 12


def test_on_the_hub_a_slice_costs_at_most_one_resolve(hub):
    paths = write_shards(hub.root / COMMIT / "data", "parquet", [800] * 60, rows=text_rows, group=200)
    stream = rs.resumable(load(f"hf://datasets/{REPO}/data/*.parquet", "parquet"))
    stream = stream.shuffle(0, buffer_size=50, max_buffer_input_shards=4, slice_bytes=(size := 300_000))
    stream.explain(), hub.reset(), hub.cdn.reset()
    assert sum(1 for _ in islice(stream, 2000)) == 2000
    slices, resolves = hub.cdn.settle() / size, sum("/resolve/" in path for _, path, _ in hub.requests)
    assert 4 <= resolves <= 1.5 * slices < len(paths)  # at these sizes, every third slice reaches into a second file


@pytest.mark.parametrize(
    ("shape", "expected"),
    [(Shape(row=3000), 4_194_304), (Shape(2740, 2_740_000, 3_000_000, 12_000_000), 12_000_000)],
    ids=["jsonl", "parquet"],
)
def test_512_ranks_have_slices_that_fit_the_hubs_limits(shape, expected):
    assert slice_size(shape, Shuffling(0, 10, 1000), 25_000, 5 * 10**13, 2048, resharded=False) == expected


@pytest.mark.filterwarnings("ignore:.* ignores Range requests")
def test_a_server_that_ignores_range_is_read_file_by_file(tmp_path, server):
    paths = write_shards(tmp_path, "jsonl", [400] * 3, rows=text_rows)
    server.honours_range = False
    stream = rs.resumable(load(server.urls(paths))).shuffle(0)
    assert "On a server that honours Range" in stream.explain()
    server.settle(), server.reset()
    assert len(set(ids(stream))) == 1200 and len(server.requests) <= 6


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_file_that_is_rewritten_between_two_of_its_slices_is_noticed(tmp_path, kind):
    paths = write_shards(tmp_path, kind, [2000], group=20)
    rows = iter(rs.resumable(load(paths)).shuffle(0, buffer_size=10, max_buffer_input_shards=1))
    next(rows)
    Path(tmp_path / "new").write_bytes(Path(paths[0]).read_bytes().replace(b"end", b"END"))
    os.utime(tmp_path / "new", (0, 1))
    os.replace(tmp_path / "new", paths[0])
    with pytest.raises(rs.DataChangedError, match="replaced while it was being read"):
        list(rows)


@skips_over_1_percent
def test_a_file_without_a_footer_counts_as_one_damaged_file(tmp_path, caplog):
    paths = write_shards(tmp_path, "parquet", [500] * 4, group=10)
    Path(paths[1]).write_bytes(Path(paths[1]).read_bytes()[:-100])
    Path(paths[3]).write_bytes(b"")
    stream = rs.resumable(load(paths), on_bad_row="skip", lanes=2).shuffle(0, buffer_size=50)
    with caplog.at_level(logging.WARNING):
        assert sorted(ids(stream)) == [*range(500), *range(1000, 1500)]
    assert stream.progress().bad_files == caplog.text.count("Skipping the rest of a damaged file") == 2


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("jsonl", {"buffer_size": 10_000}, "mixes well: "),
        ("parquet", {"buffer_size": 10, "max_buffer_input_shards": 2}, "mixes FAIRLY"),
        ("parquet", {"slice_bytes": 200_000}, "mixes POORLY.*all of them open"),
        ("jsonl.gz", {}, "mixes POORLY.*Parquet, or JSONL without compression"),
        ("jsonl", {"slice_bytes": 0}, "mixes POORLY.*Without slice_bytes=0"),
    ],
)
def test_explain_says_how_well_a_source_mixes(tmp_path, kind, options, words):
    stream = rs.resumable(load(write_shards(tmp_path, kind, [8000] * 3, group=500))).shuffle(0, **options)
    assert re.search(words, stream.explain())


def test_one_huge_first_row_does_not_make_the_slices_huge(tmp_path):
    lines = [json.dumps({"id": number, "text": "x" * (200 if number else 10**6)}) for number in range(20_000)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    first = ids(islice(rs.resumable(load([str(tmp_path / "a.jsonl")])).shuffle(0), 2000))
    assert distance(first, lambda row: row // 2000, 10) < 0.25


def test_explain_names_the_sources_of_a_mix(tmp_path):
    source = rs.resumable(load(write_shards(tmp_path, "jsonl", [10]))).shuffle(0)
    explained = rs.mix({"web": source, "code": source}, {"web": 1, "code": 1}).explain()
    assert re.search(r"source 'code':\n  jsonl: .*\nsource 'web':\n  jsonl: ", explained, re.DOTALL)
