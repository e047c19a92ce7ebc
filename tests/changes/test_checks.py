"""A resume checks what it rebuilds: functions that were edited, or that keep state of their own."""

import itertools
import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

import resumable_streams as rs
from resumable_streams.state.schema import sealed
from tests.support.data import ids, load, through_json, write_shards
from tests.support.recipes import reports

ROWS = 600
SEEN = set()


@pytest.fixture
def dataset(tmp_path):
    return load(write_shards(tmp_path, "jsonl", [ROWS // 2] * 2))


def stopped(stream, count):
    return list(islice(stream, count)), through_json(stream.state_dict())


def rest_of(stream, state, allow=()):
    stream.load_state_dict(state, allow=allow)
    return list(stream)


@pytest.mark.parametrize("stop", [5, 16, 96, 100])  # also where a block has just ended
@pytest.mark.parametrize("batched", [False, True])
def test_a_map_with_its_own_generator_is_refused_by_name_and_keeps_its_order_when_allowed(dataset, stop, batched):
    def make(seed):
        own = random.Random(seed)

        def crop(rows):
            return {"at": [own.randrange(10**6) for _ in rows["id"]] if batched else own.randrange(10**6)}

        return rs.resumable(dataset).map(crop, batched=batched, batch_size=48)

    _, state = stopped(make(0), stop)
    with pytest.raises(rs.StateMismatchError, match=r'map\(crop\) gives other rows.*allow=\{"pipeline"\}'):
        rest_of(make(0), state)
    assert ids(rest_of(make(1), state, {"pipeline"})) == list(range(stop, ROWS))


def with_closure():
    seen = set()
    return lambda row: row["id"] % 550 not in seen and not seen.add(row["id"] % 550)


def with_global():
    SEEN.clear()
    return lambda row: row["id"] % 550 not in SEEN and not SEEN.add(row["id"] % 550)


class WithAttribute:
    def __init__(self):
        self.seen = {}

    def __call__(self, row):
        is_new = row["id"] % 550 not in self.seen
        self.seen[row["id"] % 550] = True
        return is_new


@pytest.mark.parametrize("is_new", [with_closure, with_global, WithAttribute])
def test_a_filter_with_a_memory_is_refused_before_any_duplicate_and_loses_nothing_when_allowed(dataset, is_new):
    def make():
        return rs.resumable(dataset).filter(is_new()).shuffle(seed=0, buffer_size=50)

    before, state = stopped(make(), 70)
    with pytest.raises(rs.StateMismatchError, match=r"filter\(.*other answers when it is asked again"):
        rest_of(make(), state)
    found = ids(before + rest_of(make(), state, {"pipeline"}))
    assert len(set(found)) == len(found) and {row % 550 for row in found} == set(range(550))


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("stop", [40, 64, 300])
def test_a_batched_map_with_a_memory_is_refused_and_loses_nothing_when_allowed(dataset, lanes, stop):
    def make():
        is_new = with_closure()

        def unique(rows):
            return {"id": [row for row in rows["id"] if is_new({"id": row})]}

        return rs.resumable(dataset, lanes=lanes).map(unique, batched=True, batch_size=20, remove_columns="text")

    before, state = stopped(make(), stop)
    with pytest.raises(rs.StateMismatchError, match=r"map\(unique\) gives other rows"):
        rest_of(make(), state)
    assert {row % 550 for row in ids(before + rest_of(make(), state, {"pipeline"}))} == set(range(550))


@pytest.mark.parametrize("generator", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_that_makes_only_floats_is_refused_and_one_that_is_seeded_for_each_row_is_not(dataset, generator):
    def make(seeds_each_row):
        own = random.Random() if seeds_each_row else generator(0)

        def noise(row):
            if seeds_each_row:
                own.seed(row["id"])
            return {"noise": own.random()}

        return rs.resumable(dataset).map(noise).shuffle(seed=0, buffer_size=50)

    with pytest.raises(rs.StateMismatchError, match="draws from a generator of its own"):
        rest_of(make(False), stopped(make(False), 70)[1])
    before, state = stopped(make(True), 70)
    assert before + rest_of(make(True), state) == list(make(True))


def test_a_sort_of_lists_that_first_shows_in_a_later_batch_of_the_window_is_refused(tmp_path):
    path = tmp_path / "lists.jsonl"
    path.write_text("".join(json.dumps({"ids": [row] * (1 if row == 107 else 2)}) + "\n" for row in range(200)))

    def make(sorts):
        def rebatch(rows):
            return {"ids": sorted(rows["ids"], key=len) if sorts else rows["ids"]}

        return rs.resumable(load(path)).map(rebatch, batched=True, batch_size=10).shuffle(seed=0, buffer_size=30)

    stream, edited = make(sorts=False), make(sorts=True)
    list(islice(stream, 105))
    edited.load_state_dict(stream.state_dict())
    with pytest.raises(rs.StateMismatchError):
        list(edited)


def test_a_generator_that_a_map_holds_and_does_not_use_is_no_refusal(dataset):
    def make():
        held = [torch.Generator(), np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        return rs.resumable(dataset).map(lambda row: {"held": len(held)})

    assert len(rest_of(make(), stopped(make(), 70)[1])) == ROWS - 70


def as_format_2(state):
    """Without the digests that format 2 lacks. Its ledger remains."""

    def copy(item):
        if isinstance(item, dict):
            return {key: each[:2] if key == "of" else copy(each) for key, each in item.items() if key != "values"}
        return list(map(copy, item)) if isinstance(item, list) else item

    return sealed({**state, "version": 2, "lanes": copy(state["lanes"])})


@pytest.mark.parametrize("convert", [dict, as_format_2])
@pytest.mark.parametrize("above", [lambda s: s, lambda s: s.shuffle(seed=0, buffer_size=90), lambda s: s.map(dict)])
def test_a_filter_that_keeps_as_many_other_rows_is_refused(dataset, above, convert):
    def make(kept):
        return above(rs.resumable(dataset).filter(lambda row: row["id"] % 2 == kept))

    _, state = stopped(make(0), 45)
    assert len(rest_of(make(0), convert(state))) == ROWS // 2 - 45
    with pytest.raises(rs.StateMismatchError, match=r"filter\(<lambda>\) gives other rows"):
        rest_of(make(1), convert(state))


@pytest.mark.parametrize("convert", [dict, as_format_2])
@pytest.mark.parametrize("batched", [False, True])
def test_shorter_documents_under_a_later_map_lose_none(dataset, batched, convert):
    def make(longest):
        stream = rs.resumable(dataset).map(
            lambda row: {"input_ids": [row["id"] + 1] * min(longest, row["id"] % 3 * 20 + 5)}
        )
        return stream.pack(32, pad_token_id=0).map(lambda rows: {}, batched=batched, batch_size=100)

    before, state = stopped(make(100), 10 + 80 * batched)
    with pytest.raises(rs.StateMismatchError):
        rest_of(make(10), convert(state))
    rows = before + rest_of(make(10), convert(state), {"pipeline"})
    assert {int(token) for row in rows for token in row["input_ids"]} >= set(range(1, ROWS + 1))


def encoded(rows):
    return [[row, *range(row * 7 % 11)] for row in rows["id"]]


def padded(rows):
    longest = max(map(len, encoded(rows)))
    return [each + [0] * (longest - len(each)) for each in encoded(rows)]


BATCHED = {
    "row by row": (encoded, True),
    "padded to the longest": (padded, True),
    "sorted": (lambda rows: sorted(encoded(rows), key=len), False),
    "reversed": (lambda rows: encoded(rows)[::-1], False),
    "rotated": (lambda rows: encoded(rows)[1:] + encoded(rows)[:1], False),
    "shuffled": (lambda rows: random.sample(encoded(rows), len(rows["id"])), False),
}


@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize("removed", [["id", "text"], []])
@pytest.mark.parametrize("size", [2, 100])
def test_a_batch_counts_as_a_whole_unless_its_outputs_follow_their_inputs(dataset, name, removed, size):
    function, is_traced = BATCHED[name]
    mapped = dataset.map(lambda rows: {"ids": function(rows)}, batched=True, batch_size=size, remove_columns=removed)
    before, state = stopped(rs.resumable(mapped), 151)
    with reports() as reported:
        after = rest_of(rs.resumable(mapped, lanes=2), state, {"lanes"})
    counts = Counter(row["ids"][0] for row in before + after)
    assert sorted(counts) == list(range(ROWS))
    if is_traced and (size, name, bool(removed)) != (2, "padded to the longest", True):  # a pair shows too little
        assert reported == [0] and counts.total() == ROWS
    else:
        assert reported == [size] and counts.total() == ROWS + 151 % size


def test_a_random_batched_map_that_keeps_its_ids_is_traced(dataset):
    mapped = dataset.map(lambda rows: {"noise": np.random.randint(10**6, size=len(rows["id"])).tolist()}, batched=True)
    before, state = stopped(rs.resumable(mapped), 151)
    assert sorted(ids(before + rest_of(rs.resumable(mapped, lanes=2), state, {"lanes"}))) == list(range(ROWS))


def test_the_trial_of_a_batched_map_leaves_its_function_and_its_rows_alone(dataset):
    def make():
        numbers = itertools.count()

        def number(rows):
            for each in rows["ids"]:
                each.append(0)
            return {"number": [next(numbers) for _ in rows["id"]]}

        return dataset.map(lambda row: {"ids": [row["id"]]}).map(number, batched=True, batch_size=50)

    assert list(rs.resumable(make())) == list(make())


@pytest.mark.parametrize(
    "look",
    [
        lambda stream: stream.estimate(),
        lambda stream: rs.ResumableLoader(stream, 9).peek(),
        lambda stream: rs.mix({"a": stream, "b": [{}]}, {"a": 0, "b": 1}).explain(),
        lambda stream: stream.skip(5).explain(),
    ],
)
def test_a_look_at_the_rows_leaves_nothing_in_a_filters_memory(dataset, look):
    look(stream := rs.resumable(dataset, lanes=1).filter(with_closure()))
    assert ids(stream) == list(range(550))


def test_a_random_filter_keeps_its_share_through_many_changes(tmp_path):
    dataset, found, state = load(write_shards(tmp_path, "jsonl", [6000])), [], None
    for change in range(41):
        stream = rs.resumable(dataset, lanes=1 + change % 2).filter(lambda row: random.random() < 0.2)
        stream = stream.shuffle(seed=0, buffer_size=100)
        if state:
            stream.load_state_dict(state, allow={"lanes"})
        rows, state = stopped(stream, 25 if change < 40 else None)
        found += ids(rows)
    assert len(set(found)) == len(found) == pytest.approx(1200, rel=0.1)
