"""`loader.origins`, and what `origin_column` does to a batch."""

from pathlib import Path

import pytest

import resumable_streams as rs
from tests.support.data import encode, flat, ids, load, make_rows, write_shards
from tests.support.ranks import results_on_ranks


def is_at(origin, number):
    return Path(origin["file"]).read_bytes()[origin["offset"] :].startswith(encode(make_rows(1, number), "jsonl"))


@pytest.fixture
def dataset(tmp_path):
    return load(write_shards(tmp_path, "jsonl", [14, 11])).shuffle(seed=0, buffer_size=5)


@pytest.mark.parametrize(
    ("collate_fn", "options"),
    [(list, {}), (lambda rows: {"rows": rows}, {}), (tuple, {"num_workers": 1, "collate_in": "workers"})],
)
def test_batches_are_as_without_the_column(dataset, collate_fn, options):
    stream = rs.resumable(dataset, origin_column="origin")
    loader = rs.ResumableLoader(stream, 4, collate_fn=collate_fn, origins_in_batch=False, **options)
    plain = list(rs.ResumableLoader(dataset, 4, collate_fn=collate_fn))
    assert loader.peek() == plain[0] and loader.origins == []
    found = [(batch, loader.peek(), loader.origins) for batch in loader]
    assert [batch for batch, _, _ in found] == plain
    origins = flat(origins for _, _, origins in found)
    assert [is_at(*each) for each in zip(origins, ids(rs.resumable(dataset)))] == [True] * 25
    assert loader.origins == origins[-1:]


def test_by_default_they_are_in_the_batch_too(dataset):
    stream = rs.resumable(dataset, origin_column="origin")
    loader = rs.ResumableLoader(stream, 4, collate_fn=list)
    rows, origins = next(iter(loader))
    assert origins == loader.origins and all(map(is_at, origins, ids(rows))) and "origin" not in rows[0]
    loader = rs.ResumableLoader(stream, 4)
    assert next(iter(loader))["origin"] == loader.origins == origins
    with pytest.raises(rs.ResumableError, match="origin_column="):
        _ = rs.ResumableLoader(dataset).origins


def test_they_follow_rows_that_move_between_ranks(dataset):
    def run(rank):
        stream = rs.resumable(dataset, lanes=3, origin_column="origin")
        with rs.ResumableLoader(stream, 4, collate_fn=ids, origins_in_batch=False, even_batches=False) as loader:
            return [(batch, loader.origins) for batch in loader], loader.origins

    results = results_on_ranks(2, run)
    assert sorted(len(batches) for batches, _ in results) == [3, 4]
    for batches, at_the_end in results:
        assert all(is_at(origin, i) for batch, origins in batches for origin, i in zip(origins, batch, strict=True))
        assert at_the_end == batches[-1][1]
