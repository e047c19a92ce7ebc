"""How much the loader reads before it is needed."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

import resumable_streams as rs
from resumable_streams.core.row_size import size_of_all
from resumable_streams.loader import lanes as open_lanes
from resumable_streams.loader.supply import AHEAD_BYTES
from tests.support.data import flat, ids, load, write_shards
from tests.support.marks import has_empty_shares
from tests.support.ranks import results_on_ranks

LARGE = 5 << 20


def rows_of(dataset, is_large):
    """Large rows take no real memory here: they are views of one byte."""
    return dataset.map(lambda row: {"data": np.broadcast_to(np.uint8(0), LARGE if is_large(row["id"]) else 1)})


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [300] * 4)


@pytest.fixture
def taken(monkeypatch):
    """How many rows the loader has taken from its lanes, in all processes."""
    counts, read = torch.zeros(8, dtype=torch.int64).share_memory_(), open_lanes._read_chunk

    def counted(*arguments):
        chunk, worker = read(*arguments), torch.utils.data.get_worker_info()
        counts[worker.id if worker else 0] += sum(len(block.rows) for block in chunk.blocks)
        return chunk._replace(blocks=[block._replace(rows=[{"id": i} for i in ids(block.rows)]) for block in chunk[0]])

    monkeypatch.setattr(open_lanes, "_read_chunk", counted)
    return lambda: int(counts.sum())


@pytest.mark.parametrize(("workers", "lanes", "most_batches"), [(0, 1, 1), (0, 4, 1), (1, 1, 3), (4, 4, 3)])
def test_large_rows_are_read_only_a_few_batches_ahead(files, taken, workers, lanes, most_batches):
    with rs.ResumableLoader(rs.resumable(rows_of(load(files), lambda i: True), lanes=lanes), 8, workers, ids) as loader:
        ahead = [taken() - 8 * step for step, _ in enumerate(islice(loader, 60), 1)]
    assert max(ahead) <= 8 * most_batches


def test_the_bound_holds_when_rows_grow_suddenly(files, taken):
    loader = rs.ResumableLoader(rows_of(load(files), lambda i: i >= 600), 8, 0, ids)
    ahead = [(taken(), 8 * step) for step, _ in enumerate(loader, 1)]
    assert max(read - given for read, given in ahead[:50]) > 100
    assert max(read - max(given, 600) for read, given in ahead) <= 16 + AHEAD_BYTES // LARGE


def test_a_lane_of_small_rows_does_not_run_far_ahead_of_one_of_large_rows(files, taken):
    sizes = load(files[:2]).map(lambda row: {"data": np.broadcast_to(np.uint8(0), LARGE >> 3 * (row["id"] >= 300))})
    with rs.ResumableLoader(rs.resumable(sizes, lanes=2), 4, 2, ids) as loader:
        ahead = [taken() - 4 * step for step, _ in enumerate(loader, 1)]
    assert len(ahead) == 150 and max(ahead) < 80


def test_ranks_with_rows_of_other_sizes_keep_the_order_and_stay_in_step(files, tmp_path):
    def run(rank):
        dataset = load(files).map(lambda row: {"data": bytes(300_000 if 300 <= row["id"] < 340 else 1)})
        with pytest.MonkeyPatch.context() as patch:
            for module in ("supply", "steps"):
                patch.setattr(f"resumable_streams.loader.{module}.AHEAD_BYTES", 1 << 20)
            with rs.ResumableLoader(rs.resumable(dataset, lanes=3), 4, 3 * rank, ids, timeout=30) as loader:
                return [(batch, loader.gather_state()["rows"]) for batch in islice(loader, 60)]

    expected = list(islice(rs.ResumableLoader(rs.resumable(load(files), lanes=3), 8, 0, ids), 60))
    for step, ((first, rows), (second, same_rows)) in enumerate(zip(*results_on_ranks(2, run, 60))):
        assert sorted(first + second) == sorted(expected[step]) and rows == same_rows == 8 * (step + 1)
    assert step == 59


@has_empty_shares
@pytest.mark.parametrize(("batch_size", "given"), [(3, 0), (3, 14), (20, 7), (3, 1195)])
def test_the_first_batch_takes_only_its_own_rows_from_the_lanes(files, taken, monkeypatch, batch_size, given):
    stream = rs.resumable(load(files), lanes=16)
    expected = ids(stream)[given : given + batch_size]
    list(islice(stream, given))
    (loader := rs.ResumableLoader(rs.resumable(load(files)), batch_size, 0, ids)).load_state_dict(stream.state_dict())
    asked, read = Counter(), open_lanes._read_chunk
    monkeypatch.setattr(open_lanes, "_read_chunk", lambda cursor, *rest: asked.update([cursor]) or read(cursor, *rest))
    assert next(iter(loader)) == expected and taken() == batch_size
    assert given > 1000 or len(asked) == min(16, batch_size)


def test_the_first_messages_of_workers_have_only_the_first_batch(files):
    with rs.ResumableLoader(rs.resumable(load(files), lanes=16), 3, 2, ids) as loader:
        first = next(iter(loader))
        assert not any(buffer.rows for buffer in loader._running._steps._supply.buffers.values())
        assert first + flat(loader) == ids(rs.resumable(load(files), lanes=16))


@pytest.mark.parametrize(
    "value",
    [
        "x" * 10**6,
        bytes(10**6),
        np.zeros(125_000),
        torch.zeros(250_000),
        list(range(1000, 29_000)),
        {"a": [{"b": bytes(10**4)}] * 100},
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_size_of_rows_is_about_right(value):
    assert 9e6 < size_of_all([{"id": 1, "value": value}] * 10) < 11e6


def test_a_value_that_cannot_tell_its_size_is_no_error():
    assert size_of_all([{"value": torch.eye(3).to_sparse()}]) > 0
