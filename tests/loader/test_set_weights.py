"""`loader.set_weights`, against the same calls in one unbroken process, and against plain counts."""

import os
import random
from collections import Counter
from dataclasses import replace
from itertools import count, islice

import pytest
import torch

import resumable_streams as rs
from tests.support.data import NEW_DATASETS, flat, load, through_json, write_shards
from tests.support.marks import blurs_a_schedule, has_empty_shares, quick_first, replays_a_shard, shares_files
from tests.support.ranks import results_on_ranks
from tests.support.recipes import PADDING, Corpus, random_recipe

pytestmark = [blurs_a_schedule, has_empty_shares, replays_a_shard, shares_files]
NAMES = "abc"


def as_lists(rows):
    return [[int(token) for token in row["input_ids"]] for row in rows]


def weights_at(step, names=NAMES):
    rng = random.Random(step)
    return {name: rng.choice([0.1, 1, 5]) for name in names}


def steps(loader, first=0, stop=None, every=10, names=NAMES):
    """Each step's rows. The weights are set after every tenth, up to 30 times."""
    found = []
    for step, batch in zip(range(first + 1, stop + 1) if stop else count(first + 1), loader):
        found.append(batch)
        if step % every == 0 and step <= 30 * every:
            loader.set_weights(weights_at(step, names))
    return found


def mixed(files, strategy="concatenate", lanes=4, weights=None):
    """Each token is a number of its own."""

    def tokens(row):
        return {"input_ids": [row["id"] * 100 + index for index in range(2 + row["id"] * 7 % 13)]}

    sources = {name: rs.resumable(load(own)).shuffle(0, buffer_size=30).map(tokens) for name, own in files.items()}
    stream = rs.mix(sources, weights or dict.fromkeys(files, 1), by="tokens", max_epochs=1, lanes=lanes)
    options = {"window": 4} if strategy == "best_fit" else {}
    return stream.pack(16, strategy=strategy, pad_token_id=PADDING, labels=False, **options)


@pytest.fixture
def files(tmp_path):
    return {name: write_shards(tmp_path / name, "jsonl", [100] * 2, 1000 * n) for n, name in enumerate(NAMES)}


@pytest.mark.parametrize("strategy", quick_first(1, ["concatenate", "best_fit"]))
def test_the_batches_are_the_same_on_any_workers_and_ranks_and_through_saves(files, strategy, tmp_path):
    def loader(size=4, workers=0):
        return rs.ResumableLoader(mixed(files, strategy), size, workers, as_lists, even_batches=True)

    unbroken = steps(loader())
    tokens = Counter(token for row in flat(unbroken) for token in row if token != PADDING)
    assert set(tokens.values()) == {1} and sorted(tokens) == sorted(set(flat(as_lists(mixed(files)))) - {PADDING})
    assert unbroken != list(loader()) and steps(loader(workers=2)) == unbroken

    found = []
    for workers, stop in zip([2, 0, 0, 2, 0], [10, 11, 29, 41, None]):
        with loader(workers=workers) as resumed:
            if found:
                resumed.load(tmp_path)
            found += steps(resumed, len(found), stop)
            resumed.save(tmp_path)
    assert found == unbroken

    def on_rank(rank):
        with loader(2, workers=rank) as own:
            before = steps(own, stop=20)
            own.save(tmp_path / "ranks")
            return before + steps(own, 20, 60)

    assert [sorted(a + b) for a, b in zip(*results_on_ranks(2, on_rank))] == list(map(sorted, unbroken[:60]))
    (resumed := loader()).load(tmp_path / "ranks")
    assert steps(resumed, 20) == unbroken[20:]


@pytest.mark.skipif(not NEW_DATASETS, reason="needs the mix that reads every row once")
@pytest.mark.parametrize("seed", quick_first(2, range(int(os.environ.get("CHAINS", 60)))))
def test_random_recipes_resume_and_give_each_token_once_a_lap(tmp_path, seed):
    rng = random.Random(seed)
    corpus, every, workers = Corpus(tmp_path, rng), rng.choice([1, 2, 7]), 2 * (seed % 6 == 0)
    recipe = replace(random_recipe(rng), mixes_by=rng.choice(["rows", "tokens"]), files=((0, 1), (2, 3), (4,)))

    def loader(workers=0):
        return rs.ResumableLoader(recipe.stream(corpus), 2, min(workers, recipe.lanes), as_lists)

    unbroken, found, state = steps(loader(), every=every, names="012"), [], None
    for stop in [*sorted(rng.sample(range(1, len(unbroken)), min(3, len(unbroken) - 1))), None]:
        with loader(workers) as resumed:
            if state:
                resumed.load_state_dict(state, allow=rng.choice([(), {"pipeline"}]))
            found += steps(resumed, len(found), stop, every, "012")
            state = through_json(resumed.state_dict())
    assert found == unbroken
    if recipe.outputs != "resize":
        counts = [Counter(token for row in rows for token in row) for rows in (flat(found), flat(loader()))]
        assert counts[0] | Counter({PADDING: 10**6}) == counts[1] | Counter({PADDING: 10**6})


def shares(batches):
    counts = Counter(NAMES[token // 100_000] for row in flat(batches) for token in row if token != PADDING)
    return {name: round(counts[name] / counts.total(), 1) for name in NAMES}


@pytest.mark.parametrize("workers", [0, 2])
def test_they_take_effect_at_once_and_nothing_is_fetched_again(server, workers):
    files = {
        name: server.urls(write_shards(server.root / name, "jsonl", [300], 1000 * n)) for n, name in enumerate(NAMES)
    }
    sizes = []
    for is_steered in (False, True):
        stream = mixed(files, lanes=2)
        stream.explain(), server.settle(), server.reset()
        loader = rs.ResumableLoader(stream, 2, workers, as_lists)
        list(islice(loader, 20))
        if is_steered:
            loader.set_weights({"a": torch.tensor(0.8), "b": 0.2, "c": 0})
            assert shares(list(islice(loader, 43))[3:]) == {"a": 0.8, "b": 0.2, "c": 0}
        steps(loader, every=3 if is_steered else 10**6)
        sizes.append(server.settle())
    assert sizes[0] == sizes[1]


def test_the_end_of_a_source_is_logged_once(caplog):
    sources = {name: [{"input_ids": [1, 2, 3]}] * size for name, size in (("a", 20), ("b", 500))}
    stream = rs.mix(sources, {"a": 1, "b": 1}, max_epochs=1).pack(6, strategy="best_fit", window=32)
    loader = rs.ResumableLoader(stream, 2)
    for step, _ in enumerate(islice(loader, 10)):
        loader.set_weights({"a": 2 + step, "b": 1})
    assert caplog.text.count("Source 'a' has ended") == 1


def test_they_hold_in_place_of_a_schedule_until_none_or_an_edit(files):
    def loader(last=None):
        points = {0: {"a": 1, "b": 0, "c": 0}, 300: {"b": 1}, 10**6: last or {"c": 1}}
        return rs.ResumableLoader(mixed(files, lanes=1, weights=rs.Schedule(points)), 1, 0, as_lists)

    (first := loader()).set_weights({"a": 0, "b": 0, "c": 1})
    assert shares(islice(first, 30))["c"] == 1
    state = through_json(first.state_dict())
    first.set_weights(None)
    assert first.weights is None and shares(list(islice(first, 30))[3:])["b"] == 1

    same, edited = loader(), loader(last={"a": 1})
    same.load_state_dict(state), edited.load_state_dict(state)
    assert same.weights == {"a": 0, "b": 0, "c": 1} and shares(islice(same, 30))["c"] == 1
    assert edited.weights is None and shares(list(islice(edited, 30))[3:])["b"] == 1


def test_they_hold_through_a_change_and_in_the_next_epoch(files):
    old, new = (rs.ResumableLoader(mixed(files, lanes=lanes), 4, 0, as_lists) for lanes in (2, 3))
    before = list(islice(old, 3))
    old.set_weights({"a": 0, "b": 1, "c": 0})
    new.load_state_dict(old.state_dict(), allow={"lanes"})
    rest, second = list(new), list(new)
    assert shares(rest)["b"] == shares(second)["b"] == 1 and max(Counter(flat(before + rest)[0]).values()) == 1


def test_a_place_that_a_framework_saves_from_before_the_call_has_it(files):
    def loader():
        return rs.ResumableLoader(mixed(files), 4, 0, as_lists)

    list(islice(first := loader(), 3))
    earlier = first.snapshot()
    held = steps(first, stop=5, every=2)
    first.trained_up_to = lambda: earlier
    (resumed := loader()).load_state_dict(through_json(first.state_dict()))
    assert list(resumed) == held + list(first)


def test_a_collator_that_changes_rows_does_not_change_the_order():
    def emptying(rows):
        return [[row["input_ids"].pop() for _ in range(len(row["input_ids"]))] for row in rows]

    def loader(collate):
        sources = {name: rs.resumable(range(200)).map(lambda n: {"input_ids": [n] * (1 + n % 5)}) for name in NAMES}
        return rs.ResumableLoader(rs.mix(sources, weights_at(0), by="tokens", max_epochs=1), 4, 0, collate)

    assert steps(loader(emptying), every=3) == steps(loader(as_lists), every=3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1, "b": 1, "c": 1, "d": 1}, "names 'd'"),
        ({"a": 1, "b": 1}, "'c' has no weight"),
        ({"a": 1, "b": float("nan"), "c": 1}, "weight of 'b'"),
        ({"a": 0, "b": 0, "c": 0}, "At least one"),
        ([1, 2, 3], "must be a dict"),
    ],
)
def test_bad_weights_are_refused_and_change_nothing(files, weights, message):
    unbroken, loader = (rs.ResumableLoader(mixed(files), 4, 0, as_lists) for _ in range(2))
    before = list(islice(loader, 3))
    with pytest.raises(ValueError, match=message):
        loader.set_weights(weights)
    assert before + list(loader) == list(unbroken)


def test_a_stream_without_a_mix_of_its_own_is_refused():
    for stream in (rs.resumable(range(9)), rs.mix({"a": range(9)}, {"a": 1}, max_epochs=1).repeat(2)):
        with pytest.raises(rs.ResumableError, match=r"needs a stream of rs\.mix"):
            rs.ResumableLoader(stream).set_weights({"a": 1})


def test_ranks_with_other_weights_are_refused_and_go_on(files):
    def on_rank(rank):
        unbroken, loader = (rs.ResumableLoader(mixed(files), 2, 0, as_lists) for _ in range(2))
        expected, found, messages = list(unbroken), list(islice(loader, 3)), []
        for weights in ({"a": 1, "b": 1, "c": 1 + rank}, {"a": 1, "b": 1, "c": 1 - 2 * rank}):
            with pytest.raises((ValueError, rs.ResumableError)) as caught:
                loader.set_weights(weights)
            messages.append(str(caught.value))
        return found + list(loader) == expected, messages

    for is_same, (other, bad) in results_on_ranks(2, on_rank):
        assert is_same and "Rank 0 sets the weights" in other and "weight of 'c'" in bad
