"""Rows that cannot be made into a batch, and token files."""

import numpy as np
import pytest
import torch

import resumable_streams as rs
from tests.support.data import batch_ids, flat, load, write_shards
from tests.support.ranks import results_on_ranks


def with_odd_row(tmp_path, value, **options):
    dataset = load(write_shards(tmp_path, "parquet", [40])).map(
        lambda row: {"tokens": value if row["id"] == 17 else np.ones(3)}
    )
    return rs.resumable(dataset.shuffle(seed=0, buffer_size=8), lanes=2, **options)


def stacked(rows):
    return {"id": torch.tensor([row["id"] for row in rows]), "tokens": np.stack([row["tokens"] + 1 for row in rows])}


@pytest.mark.parametrize("value", [None, np.ones(4)])
@pytest.mark.parametrize(("workers", "collate_fn", "collate_in"), [(0, None, "main"), (1, stacked, "workers")])
def test_a_bad_row_is_named_or_skipped(tmp_path, value, workers, collate_fn, collate_in):
    def loader(**options):
        stream = with_odd_row(tmp_path, value, **options)
        return rs.ResumableLoader(stream, 4, workers, collate_fn, collate_in=collate_in)

    found = []
    with loader() as strict, pytest.raises(rs.BadDataError, match=r"part-000.parquet, row 17: .*on_bad_row"):
        for batch in strict:
            found += batch["id"].tolist()
    with loader(on_bad_row="skip") as skipping, loader(on_bad_row="skip") as resumed:
        skipping.load_state_dict(strict.state_dict())
        assert sorted(found + flat(batch_ids(skipping))) == [*range(17), *range(18, 40)]
        resumed.load_state_dict(skipping.state_dict())
        assert skipping.progress().bad_rows == resumed.progress().bad_rows == 1


def test_ranks_stay_in_step_when_one_skips_a_row(tmp_path):
    stream = lambda rank: with_odd_row(tmp_path / str(rank), None, on_bad_row="skip")  # noqa: E731
    found = results_on_ranks(2, lambda rank: batch_ids(rs.ResumableLoader(stream(rank), 4)))
    assert list(map(len, found)) == [5, 5] and sorted(flat(flat(found))) == [*range(17), *range(18, 40)]


@pytest.mark.parametrize("place", [0, 2])
def test_a_column_that_only_some_rows_have_is_never_dropped_nor_skipped(place):
    rows = [{"id": number, **({"loss_mask": 1} if number == place else {})} for number in range(4)]
    with pytest.raises(rs.BadDataError, match=f"index {place}: .*'loss_mask'"):
        list(rs.ResumableLoader(rs.resumable(rows, on_bad_row="skip"), 4))


def test_skipping_stops_when_it_is_more_than_stray_damage():
    rows = [{"id": number, "score": None if number % 4 else 0.5} for number in range(400)]
    with pytest.raises(rs.BadDataError, match="12 of 16 rows were like that"):
        list(rs.ResumableLoader(rs.resumable(rows, on_bad_row="skip"), 4))


@pytest.mark.parametrize("kind", [np.uint16, np.uint32])
def test_a_token_file_comes_out_as_an_embedding_takes_it(tmp_path, kind):
    np.arange(60_000, 60_016, dtype=kind).tofile(tmp_path / "tokens.bin")
    tokens = np.memmap(tmp_path / "tokens.bin", kind, "r").reshape(-1, 4)
    mixed = rs.mix({"file": tokens, "other": [{"input_ids": np.arange(4)}]}, {"file": 1, "other": 1})
    batches = [
        rs.ResumableLoader(tokens, 2).peek(),
        rs.ResumableLoader([{"input_ids": row} for row in tokens], 2).peek()["input_ids"],
        next(iter(torch.utils.data.DataLoader(mixed, 2)))["input_ids"],
    ]
    assert [(batch.dtype, batch[0, 0]) for batch in batches] == [(torch.int64, 60_000)] * 3
