"""Iterables with torchdata's `state_dict` and `load_state_dict`."""

import random
import threading
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

import resumable_streams as rs
from resumable_streams.core.equality import same
from resumable_streams.sources.foreign_state import from_json, to_json
from resumable_streams.testing import assert_resumes
from tests.support.data import flat, ids, make_rows, through_json
from tests.support.iterables import Counting, Sharded, made
from tests.support.marks import shares_files
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("iterable", [Counting(range(25)), Counting(range(25), 4000), Sharded(range(25))])
@shares_files
def test_resumes_at_every_row(iterable, lanes):
    rows = assert_resumes(lambda: rs.resumable(iterable, lanes=lanes).shuffle(seed=0, buffer_size=4).repeat(2))
    assert Counter(ids(rows)) == dict.fromkeys(range(25), 2) and len({row["noise"] for row in rows}) == 50


def test_a_resume_makes_no_used_row_again():
    stream, resumed = rs.resumable(Counting(range(1000))), rs.resumable(Counting(range(1000)))
    stream.set_epoch(3)
    list(islice(stream, 900))
    made.clear()
    resumed.load_state_dict(through_json(stream.state_dict()))
    rows = list(resumed)
    assert ids(rows) == made == list(range(900, 1000)) and rows[0]["epoch"] == 3


def test_workers_get_each_row_once_although_it_divides_its_rows_too():
    loader = rs.ResumableLoader(Counting(range(40)), 4, num_workers=2, collate_fn=ids)
    with loader, pytest.warns(rs.ResumableWarning, match="share each file by row"):
        assert sorted(flat(loader)) == list(range(40))


def test_shards_are_made_by_one_lane_each():
    stream = rs.resumable(Sharded(range(40)), lanes=4)
    stream.state_dict()
    made.clear()
    assert sorted(ids(stream)) == sorted(made) == list(range(40))


def test_one_that_divides_its_rows_among_ranks_is_refused():
    results = on_ranks(2, lambda rank: list(rs.ResumableLoader(Counting(range(rank, 40, 2)), 2)))
    assert all(isinstance(each, rs.ResumableError) for each in results), results


@shares_files
def test_changes():
    stream = rs.resumable(Sharded(range(60)), lanes=2).shuffle(seed=0, buffer_size=7)
    before, state = ids(islice(stream, 23)), through_json(stream.state_dict())
    parts = {"own": Sharded(range(60)), "new": make_rows(9, 100)}
    changed = rs.mix(parts, {"own": 1, "new": 1}, max_epochs=1, lanes=7)
    changed.load_state_dict(state, allow={"pipeline", "lanes"})
    assert sorted(before + ids(changed)) == [*range(60), *range(100, 109)]
    (other := Sharded(range(60))).num_shards = 5
    with pytest.raises(rs.StateMismatchError, match=r"had 4 shards .* no allow= permits"):
        rs.resumable(other).load_state_dict(state, allow={"pipeline", "lanes", "files"})


def test_a_state_keeps_its_types():
    state = {1: (random.getstate(), b"\xff", {2}), "$": [np.arange(3, dtype=np.uint32), np.float32(1), float("inf")]}
    state |= {"torch": torch.get_rng_state(), "numpy": np.random.default_rng(0).bit_generator.state}
    assert same(from_json(through_json(to_json(state))), state)


def test_mistakes_are_named():
    (locked := Counting(range(3))).lock = threading.Lock()
    with pytest.raises(rs.ResumableError, match="copying it fails"):
        rs.resumable(locked)
    (odd := Counting(range(3))).ballast = range(2)
    with pytest.raises(rs.ResumableError, match="gave a range"):
        list(rs.resumable(odd))
    with pytest.raises(TypeError, match="an iterable with state_dict"):
        rs.resumable(iter([1]))
