"""A tree of `datasets` that is not the expected one is never translated in silence."""

import datasets
import pytest
from datasets import interleave_datasets
from datasets import iterable_dataset as hf

import resumable_streams as rs
from tests.support.data import ids, load, write_shards


@pytest.fixture
def dataset(tmp_path):
    return load(write_shards(tmp_path, "parquet", [3] * 4))


def test_datasets_5_0_is_refused(dataset, monkeypatch):
    monkeypatch.setattr(datasets, "__version__", "5.0.1")
    with pytest.raises(rs.ResumableError, match=r"datasets 5\.0\.1.*datasets>=5\.1"):
        rs.resumable(dataset)


def test_a_shuffle_in_the_shape_of_5_0_is_refused_on_any_version(dataset):
    shuffled = dataset.shuffle(seed=0)
    parts = [dataset._ex_iterable.shard_data_sources(2, index) for index in range(2)]
    shuffled._ex_iterable.ex_iterable = hf.CyclingMultiSourcesExamplesIterable(parts, "all_exhausted")
    with pytest.raises(rs.ResumableError, match="mixes parts of one source"):
        rs.resumable(shuffled)
    halves = interleave_datasets([dataset.shard(2, index) for index in range(2)])
    assert sorted(ids(rs.resumable(halves.shuffle(seed=0)))) == sorted(
        ids(interleave_datasets([dataset.shard(2, 0), dataset.shard(2, 1)]))
    )


def test_a_new_setting_warns(dataset):
    taken = dataset.take(3)
    taken._ex_iterable.from_the_end = True
    with pytest.warns(rs.ResumableWarning, match="TakeExamplesIterable the setting from_the_end=True"):
        rs.resumable(taken)


def test_a_missing_setting_is_refused(dataset):
    taken = dataset.take(3)
    del taken._ex_iterable.n
    with pytest.raises(rs.ResumableError, match="has a shape that this release does not know"):
        rs.resumable(taken)


def test_a_new_stopping_strategy_is_refused(dataset):
    mixed = interleave_datasets([dataset, dataset])
    mixed._ex_iterable.stopping_strategy = "half_exhausted"
    with pytest.raises(rs.ResumableError, match="half_exhausted"):
        rs.resumable(mixed)
