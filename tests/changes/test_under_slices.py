"""Changes under a shuffle by slices, on a corpus with far more slices than a lane has open."""

import json
import random
from collections import Counter
from itertools import islice

import pytest

import resumable_streams as rs
from tests.support.data import ids, load, through_json, write_shards
from tests.support.marks import quick_first, ranks_end_apart
from tests.support.recipes import EVERYTHING

ROWS = 600


@pytest.fixture(scope="module", params=["jsonl", "parquet"])
def paths(request, tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("slices"), request.param, [ROWS] * 6, group=6)


def shuffled(files, lanes=1, seed=0, **options):
    stream = rs.resumable(load(files), lanes=lanes, **options)
    return stream if seed is None else stream.shuffle(seed, buffer_size=20, max_buffer_input_shards=3)


def after(stream, old):
    stream.load_state_dict(through_json(old.state_dict()), EVERYTHING, old.manifest())
    return stream


@pytest.mark.parametrize("seed", quick_first(4, range(20)))
def test_each_row_comes_once_as_files_leave_and_return(paths, seed):
    rng, stream, found = random.Random(seed), shuffled(paths[:3]), []
    for _ in range(6):
        found += ids(islice(stream, rng.choice([0, 7, 150])))
        files = sorted(rng.sample(paths, rng.randint(2, 6)))
        stream = after(shuffled(files, rng.choice([1, 2, 5]), rng.choice([0, 0, 1, None])), stream)
    assert sorted(found + ids(after(shuffled(paths, 3), stream))) == list(range(6 * ROWS))


def test_the_state_does_not_grow_with_progress_or_with_many_changes(paths):
    stream, found, sizes = shuffled(paths, 2), [], []
    for number in range(40):
        found += ids(islice(stream, 70))
        sizes.append(len(json.dumps(stream.state_dict()["lanes"])))
        stream = after(shuffled(paths, 3 - number % 2), stream)
    assert sorted(found + ids(stream)) == list(range(6 * ROWS))
    assert max(sizes[20:]) < 1.3 * max(sizes[:10])


def test_added_files_are_drawn_in_proportion_until_the_end(paths):
    stream = shuffled(paths[:4], 2)
    before = ids(islice(stream, 2 * ROWS))
    found = ids(after(shuffled(paths, 3), stream))
    assert sorted(before + found) == list(range(6 * ROWS))
    shares = [sum(row >= 4 * ROWS for row in found[at : at + ROWS]) / ROWS for at in range(0, 4 * ROWS, ROWS)]
    assert shares[0] > 0.3 and shares[1:] == pytest.approx([0.5] * 3, abs=0.12)  # begun slices come first


def test_a_shuffle_that_is_added_mixes_the_rest(paths):
    stream = shuffled(paths, seed=None)
    list(islice(stream, ROWS // 2))
    found = ids(islice(after(shuffled(paths), stream), 900))
    assert len(Counter(row // (ROWS // 2) for row in found)) >= 10


@ranks_end_apart
def test_ranks_that_each_load_their_own_state_agree_on_added_files(paths):
    found, states = [], []
    for rank in range(2):
        stream = shuffled(paths[:3], 2, rank=rank, world_size=2)
        found += ids(islice(stream, 100 + 300 * rank))
        stream = after(shuffled(paths, 2, rank=rank, world_size=2), stream)
        found += ids(islice(stream, 200))
        states.append(stream.state_dict())
    (whole := shuffled(paths, 3)).load_state_dict(states, {"lanes"})
    assert sorted(found + ids(whole)) == list(range(6 * ROWS))
