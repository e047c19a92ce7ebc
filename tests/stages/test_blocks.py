"""Stages that work on many rows at a time give what they would give row by row."""

import random
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch
from datasets import concatenate_datasets, interleave_datasets

import resumable_streams as rs
from resumable_streams.ledger.origins import MixedOrigins
from resumable_streams.stages.interleave.drawing import Interleaver
from resumable_streams.testing import assert_resumes
from tests.support.data import ids, load, write_shards
from tests.support.tokens import by_words, worded

MIXES = {
    "in turn": lambda parts: interleave_datasets(parts),
    "at random": lambda parts: interleave_datasets(parts, [0.6, 0.1, 0.3], 1, stopping_strategy="all_exhausted"),
    "by size": lambda parts: concatenate_datasets(parts).shuffle(seed=0, buffer_size=1),
}


@pytest.fixture
def parts(tmp_path):
    kinds = {"jsonl": [400, 300], "parquet": [90], "csv": [250]}
    return [
        load(write_shards(tmp_path, kind, sizes, 1000 * number, rows=worded(5), group=37))
        for number, (kind, sizes) in enumerate(kinds.items())
    ]


def blocks_in(stream):
    plan = stream.run.plan.resolve(1, 1)
    return sum(1 for _ in plan.open(plan.lane(0, 0), {"at": None}))


@pytest.mark.parametrize("name", MIXES)
def test_interleaving_in_blocks_has_the_order_of_single_draws(parts, monkeypatch, name):
    dataset = MIXES[name]([part.select_columns("id") for part in parts])
    found = ids(rs.resumable(dataset))
    assert name == "by size" or blocks_in(rs.resumable(dataset)) < len(found) / 10
    monkeypatch.setattr(Interleaver, "_order", lambda self, at_hand: np.array([self.choices[self._choose()]]))
    assert ids(rs.resumable(dataset)) == found


@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_a_mix_has_one_order_however_its_blocks_are_cut(parts, monkeypatch, by):
    def make():
        sources = {
            name: part.map(lambda batch: {"input_ids": by_words(batch["text"])}, batched=True)
            for name, part in zip("abc", parts)
        }
        return rs.mix(sources, rs.Schedule({0: {"a": 1, "b": 2}, 777: {"a": 3, "b": 1, "c": 2}}), by=by, max_epochs=2)

    found = ids(make())
    assert blocks_in(make()) < len(found) / 10
    monkeypatch.setattr("resumable_streams.stages.mix.source._MOST_ROWS_AT_ONCE", 1)
    assert ids(make()) == found


class Items:
    """Only a few of them draw."""

    def __init__(self, draw, fails=None):
        self.draw, self.fails, self.row = draw, fails, {}

    def __len__(self):
        return 300

    def __getitem__(self, index):
        if index == self.fails:
            raise KeyError(index)
        self.row |= {"id": index, "noise": float(self.draw()) if index % 70 == 69 else 0}
        return self.row


@pytest.mark.parametrize("draw", [random.random, lambda: np.random.randn(), lambda: torch.rand(())])
def test_an_items_random_numbers_do_not_depend_on_its_block(draw):
    rows = assert_resumes(lambda: rs.resumable(Items(draw)), stops=[5, 68, 69, 100, 209])
    assert ids(rows) == list(range(300)) and len({row["noise"] for row in rows}) == 5
    assert sorted(rs.resumable(Items(draw), lanes=7), key=lambda row: row["id"]) == rows


def test_items_that_draw_nothing_share_a_seeding(monkeypatch):
    seedings = []
    monkeypatch.setattr(random, "seed", seedings.append)
    assert list(rs.resumable(range(20_000))) == list(range(20_000)) and len(seedings) < 80


def test_the_items_before_one_that_fails_come_first():
    rows = iter(rs.resumable(Items(int, fails=200)))
    assert ids(islice(rows, 200)) == list(range(200))
    with pytest.raises(KeyError):
        next(rows)


class Counted:
    """Knows how many of its kind are alive."""

    alive = 0

    def __init__(self):
        Counted.alive += 1

    def __del__(self):
        Counted.alive -= 1


@pytest.mark.parametrize("start", [0, 700])
def test_a_shuffle_holds_one_window(tmp_path, small_reads, start):
    small_reads(4096)
    window, dataset = 2000, load(write_shards(tmp_path, "jsonl", [5 * 2000]))

    def make():
        return rs.resumable(dataset).map(lambda row: {"value": Counted()}).shuffle(seed=0, buffer_size=window)

    stream, earlier = make(), make()
    with closing(iter(earlier)) as rows:
        assert sum(1 for _ in islice(rows, start)) == start
    stream.load_state_dict(earlier.state_dict())
    alive = [Counted.alive for _ in stream]
    assert max(alive) < 2 * window and window / 2 < max(alive[window if start else 0 :]) < 1.2 * window


def test_any_stretch_of_a_mixed_blocks_origins_is_that_of_its_rows():
    rng = random.Random(0)
    order = np.array(rng.choices(range(3), k=300))
    parts = [[(source, row) for row in range(np.count_nonzero(order == source))] for source in range(3)]
    expected = [(source, np.count_nonzero(order[:at] == source)) for at, source in enumerate(order)]
    for _ in range(50):
        start, stop = sorted(rng.sample(range(320), 2))
        assert list(MixedOrigins(parts, order)[start:stop][1:]) == expected[start:stop][1:]
