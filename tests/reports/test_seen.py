"""`stream.seen` and `stream.unseen`, against the rows that the tests have counted."""

import os
import random
from dataclasses import replace
from itertools import islice

import datasets
import pytest

import resumable_streams as rs
from resumable_streams.cli import summarize
from tests.support.data import NEW_DATASETS, ids, load, text_rows, through_json, write_shards
from tests.support.marks import blurs_a_schedule, has_empty_shares, quick_first, replays_a_shard, shares_files
from tests.support.recipes import EVERYTHING, PADDING, Corpus, changed, random_recipe, row_of, used_up

pytestmark = [blurs_a_schedule, has_empty_shares, replays_a_shard, shares_files]


@pytest.mark.skipif(not NEW_DATASETS, reason="needs the mix that reads every row once")
@pytest.mark.parametrize("seed", quick_first(15, range(int(os.environ.get("CHAINS", 60)))))
def test_a_chain_of_changes(tmp_path, seed, small_reads):
    rng = random.Random(seed)
    small_reads(rng.choice([60, 300, 1 << 16]))
    corpus, recipe = Corpus(tmp_path, rng), random_recipe(rng)
    state, counted, moduli, restarted = None, set(), set(), set()
    for _ in range(rng.randint(2, 5)):
        stream, moduli = recipe.stream(corpus), moduli.union(recipe.moduli)
        if state:
            stream.load_state_dict(state, allow=EVERYTHING)
        outputs = [row["input_ids"] for row in islice(stream, rng.choice([0, 1, 5, 20, 60, 200]))]
        had = {row_of(token) for tokens in outputs for token in tokens if token != PADDING}
        counted, restarted = counted | had, restarted - had
        state, rows = through_json(stream.state_dict()), replace(recipe, moduli=()).rows(corpus)

        seen, unseen = ids(recipe.stream(corpus).seen(state)), ids(recipe.stream(corpus).unseen(state))
        assert sorted(seen + unseen) == sorted(rows)
        assert rows & counted - restarted <= set(seen)
        assert [row for row in set(seen) - counted if all(row % each for each in moduli)] == []
        if state["finished"]:
            break
        if recipe.outputs == "resize":  # a change forgets a batch of which only some outputs have gone
            restarted |= had - set(+used_up(outputs)[0])
        recipe = changed(recipe, rng, rng.randint(1, 3))


SELECTIONS = {
    "all": lambda stream: stream,
    "take": lambda stream: stream.take(130),
    "skip": lambda stream: stream.skip(70),
    "split": lambda stream: stream.split(30)[0],
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "feather.arrow", "csv", "jsonl.gz", "tar", "list"])
def test_a_source_is_what_take_skip_and_split_leave(tmp_path, kind, select):
    data = [{"id": n} for n in range(200)] if kind == "list" else load(write_shards(tmp_path, kind, [100, 100]))
    for lanes, shuffles in ((1, False), (2, True)):
        stream = select(rs.resumable(data, lanes=lanes))
        stream = stream.shuffle(0, buffer_size=16) if shuffles else stream
        everything, had = sorted(map(str, stream)), sorted(map(str, islice(stream, 50)))
        state = stream.state_dict()
        assert sorted(map(str, stream.seen(state))) == had
        assert sorted([*had, *map(str, stream.unseen(state))]) == everything


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_only_the_parts_that_are_needed_are_fetched(server, kind):
    paths = write_shards(
        server.root, kind, [4000] * 4, rows=lambda count, start: text_rows(count, 2000, start), group=50
    )
    stream, size = (
        rs.resumable(load(server.urls(paths))).shuffle(0, buffer_size=100, max_buffer_input_shards=2),
        sum(map(os.path.getsize, paths)),
    )
    rows = iter(stream)
    for count, part in ((400, stream.seen), (15_200, stream.unseen)):
        list(islice(rows, count))
        state = stream.state_dict()
        server.settle(), server.reset()
        assert len(list(part(state))) == 400
        assert server.settle() < 0.25 * size


def test_an_earlier_epoch_is_seen_but_for_what_was_added(tmp_path):
    paths = write_shards(tmp_path, "jsonl", [10, 10, 10])
    old = rs.mix({"a": load(paths[:1])}, {"a": 1})
    old.set_epoch(1)
    list(islice(old, 3))
    new = rs.mix({"a": load(paths[:2]), "b": load(paths[2:])}, {"a": 1, "b": 1})
    new.load_state_dict(old.state_dict(), allow={"files"})
    had, state = ids(islice(new, 4)), new.state_dict()
    assert set(ids(new.seen(state))) == {*range(10), *had}
    assert ids(new.unseen(state, source="b")) == [row for row in range(20, 30) if row not in had]


def test_a_folder_of_a_loader_gives_whole_rows_with_origins_and_inspect_their_counts(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [200, 200]))
    stream = rs.resumable(dataset, lanes=2, origin_column="origin").shuffle(0, buffer_size=20).select_columns("id")
    loader = rs.ResumableLoader(stream.repeat(3), 10)
    list(islice(loader, 10))
    loader.save(tmp_path / "save")
    seen = list(stream.repeat(3).seen(tmp_path / "save"))
    assert len(seen) == 100 and stream.fetch(seen[0].pop("origin")) == seen[0] and "text" in seen[0]
    counts = summarize(loader.state_dict(), {})["seen"]["all"]
    assert (counts["seen_rows"], counts["unseen_rows"]) == (100, pytest.approx(300, rel=0.05))


@pytest.mark.filterwarnings("ignore::resumable_streams.ResumableWarning")
def test_refusals_come_at_the_call(tmp_path):
    stream = rs.mix({"a": datasets.Dataset.from_dict({"id": range(9)})}, {"a": 1})
    state = stream.state_dict()
    with pytest.raises(ValueError, match=r"source is 'b', and the stream's mix has the sources \['a'\]"):
        stream.seen(state, source="b")
    with pytest.raises(rs.StateMismatchError, match=r"filter.* was added\. seen and unseen need the stream as it was"):
        stream.filter(bool).unseen(state)
    with pytest.raises(rs.ResumableError, match="numbers its rows"):
        stream.map(lambda row, index: row, with_indices=True).seen(state)
