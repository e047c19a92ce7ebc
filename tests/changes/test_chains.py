"""Chains of random changes, against plain counts of the rows."""

import os
import random
from collections import Counter
from itertools import islice

import pytest

from tests.support.data import NEW_DATASETS, through_json
from tests.support.marks import blurs_a_schedule, has_empty_shares, quick_first, replays_a_shard, shares_files
from tests.support.recipes import EVERYTHING, Corpus, changed, most_uses, random_recipe, reports, used_up

pytestmark = [
    pytest.mark.skipif(not NEW_DATASETS, reason="needs the mix that reads every row once"),
    blurs_a_schedule,
    has_empty_shares,
    replays_a_shard,
    shares_files,
]


def outputs(stream, count=None):
    return [[int(token) for token in row["input_ids"]] for row in islice(stream, count)]


def assert_each_row_once_a_lap(counts, recipes, corpus):
    laps, last = recipes[0].laps, recipes[-1].rows(corpus)
    assert {row: count for row, count in counts.items() if count > laps} == {}
    # A row that a filter dropped may be passed for good. One whose file was away must still come, on every lap left.
    wanted = {row for row in last if all(row % each for recipe in recipes for each in recipe.moduli)}
    always = wanted.intersection(*(recipe.rows(corpus) for recipe in recipes))
    assert [row for row in always if counts[row] != laps] == []
    assert [row for row in wanted if not counts[row]] == []


@pytest.mark.parametrize("seed", quick_first(20, range(int(os.environ.get("CHAINS", 60)))))
def test_a_chain_of_changes(tmp_path, seed, small_reads):
    rng = random.Random(seed)
    small_reads(rng.choice([60, 300, 1 << 16]))
    corpus, recipes = Corpus(tmp_path, rng), [random_recipe(rng)]
    stream, counts, since_change, read_again = recipes[0].stream(corpus), Counter(), [], 0
    packed = []  # a document goes on where it was, so these count over all changes

    def note(found):
        (packed if recipes[-1].packs else since_change).extend(found)

    for _ in range(rng.randint(1, 5)):
        count, state = rng.choice([0, 1, 5, 20, 60]), through_json(stream.state_dict())
        unbroken = outputs(stream, count)
        if len(unbroken) < count:
            note(unbroken)
            break

        # Between changes, resumed equals unbroken. Allowing changes makes no difference where there are none.
        found, first = [], rng.randint(0, count)
        for part in (first, count - first):
            stream = recipes[-1].stream(corpus)
            with reports() as reported:
                stream.load_state_dict(state, allow=rng.choice([(), EVERYTHING]))
            found += outputs(stream, part)
            state = through_json(stream.state_dict())
        assert (found, reported) == (unbroken, [])
        note(found)

        recipes.append(changed(recipes[-1], rng, rng.randint(1, 3)))
        stream = recipes[-1].stream(corpus)
        with reports() as reported:
            stream.load_state_dict(state, allow=EVERYTHING)
        read_again += sum(reported)
        # After a change that only a function's results show, some lanes may go on in the middle of a row.
        if reported and any(stream.state_dict()[key] != state[key] for key in ("plan", "lane_count")):
            whole, partly = used_up(since_change)
            assert partly == read_again
            counts, since_change, read_again = counts + whole, [], 0
    else:
        note(outputs(stream))
    whole, partly = used_up(since_change)
    assert partly == read_again
    assert most_uses(packed) <= recipes[0].laps
    assert_each_row_once_a_lap(counts + whole + used_up(packed)[0], recipes, corpus)
