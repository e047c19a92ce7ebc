"""`stream.exclude`, against the run without it."""

import os
import random
from collections import Counter
from itertools import islice

import pytest

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import NEW_DATASETS, ids, load, through_json, write_shards
from tests.support.marks import blurs_a_schedule, has_empty_shares, quick_first, replays_a_shard, shares_files
from tests.support.recipes import EVERYTHING, PADDING, Corpus, changed, random_recipe, row_of

pytestmark = [blurs_a_schedule, has_empty_shares, replays_a_shard, shares_files]


def origins_by_id(dataset):
    return {row["id"]: row["origin"] for row in rs.resumable(dataset, origin_column="origin")}


def tokens_of(rows):
    return [int(token) for row in rows for token in row["input_ids"] if token != PADDING]


@pytest.mark.skipif(not NEW_DATASETS, reason="needs the mix that reads every row once")
@pytest.mark.parametrize("seed", quick_first(20, range(int(os.environ.get("CHAINS", 60)))))
def test_a_list_that_grows_at_each_resume(tmp_path, seed, small_reads):
    rng = random.Random(seed)
    small_reads(rng.choice([60, 300, 1 << 16]))
    kinds = ["jsonl", "jsonl", "parquet", "csv", "arrow", "feather.arrow", "jsonl.gz"]
    corpus, recipe = Corpus(tmp_path, rng, kinds), random_recipe(rng)
    origins = {}
    for source, files in enumerate(recipe.files):
        origins |= origins_by_id(corpus.load(source, files)) if files else {}
    # These change how many rows a later window or batch has, or what the outputs are.
    keeps_order = recipe.outputs != "resize" and not (recipe.packs and recipe.shuffles_outputs)
    unbroken, found, state, excluded, expected = tokens_of(recipe.stream(corpus)), [], None, set(), []

    for count in [*rng.choices([0, 1, 5, 20], k=3), None]:
        stream = recipe.stream(corpus).exclude([origins[row] for row in excluded])
        if state:
            stream.load_state_dict(state)
        part = tokens_of(islice(stream, count))
        assert excluded.isdisjoint(map(row_of, part))
        found, state = found + part, through_json(stream.state_dict())
        if state["finished"]:
            break
        excluded |= set(rng.sample(sorted(origins), len(origins) // 8))

    found, expected = ([token for token in each if row_of(token) not in excluded] for each in (found, unbroken))
    if recipe.outputs == "resize":
        assert set(map(row_of, found)) == set(map(row_of, expected))
    elif keeps_order and recipe.outputs != "best_fit" and (recipe.lanes == 1 or not (excluded or recipe.outputs)):
        assert found == expected
    else:
        assert Counter(found) == Counter(expected)


@pytest.mark.skipif(not NEW_DATASETS, reason="needs the mix that reads every row once")
@pytest.mark.parametrize("seed", quick_first(5, range(30)))
def test_it_holds_through_a_change(tmp_path, seed):
    rng = random.Random(seed)
    corpus, recipe = Corpus(tmp_path, rng, ["jsonl", "parquet"]), random_recipe(rng)
    other = changed(recipe, rng, 3)
    other = type(other)(**{**vars(other), "files": recipe.files, "moduli": recipe.moduli})
    source = next(source for source, files in enumerate(recipe.files) if files)
    origins = dict(list(origins_by_id(corpus.load(source, recipe.files[source])).items())[::3])
    old, new = (each.stream(corpus).exclude(origins.values()) for each in (recipe, other))
    before = tokens_of(islice(old, 5))
    new.load_state_dict(through_json(old.state_dict()), allow=EVERYTHING)
    assert set(map(row_of, before + tokens_of(new))) == recipe.rows(corpus) - origins.keys()


@pytest.mark.parametrize("strategy", [None, "concatenate", "best_fit"])
@pytest.mark.parametrize("lanes", [1, 3])
def test_it_resumes_anywhere_and_progress_counts_the_rows(tmp_path, strategy, lanes):
    dataset = load(write_shards(tmp_path, "jsonl", [20, 20]))
    origins = [origin for row, origin in origins_by_id(dataset).items() if row % 4 == 0]

    def make():
        stream = rs.resumable(dataset, lanes=lanes).exclude(origins).shuffle(0, buffer_size=9)
        stream = stream.map(lambda row: {"input_ids": [row["id"]] * (2 + row["id"] % 5)})
        options = {"window": 3} if strategy == "best_fit" else {}
        return stream.pack(7, strategy=strategy, pad_token_id=PADDING, labels=False, **options) if strategy else stream

    assert set(tokens_of(assert_resumes(make))) == {row for row in range(40) if row % 4}
    with rs.ResumableLoader(make(), collate_fn=list) as loader:
        list(loader)
        assert loader.progress().excluded == 10


def test_a_resume_that_has_lost_the_call_is_refused():
    stream = rs.resumable(range(10))
    next(iter(old := stream.exclude([{"file": "", "offset": 5}])))
    with pytest.raises(rs.StateMismatchError, match=r"exclude was removed.*exclude\(\[\]\)"):
        stream.load_state_dict(old.state_dict())
    for new, allow in ((stream.exclude([]), ()), (stream, {"pipeline"})):
        new.load_state_dict(old.state_dict(), allow=allow)
        assert list(new) == list(range(1, 10))


def test_each_lane_keeps_its_order():
    rows = [{"id": n} for n in range(300)]
    unbroken = ids(rs.resumable(rows, lanes=3).shuffle(0))
    found = ids(rs.resumable(rows, lanes=3).shuffle(0).exclude({"file": "", "offset": n} for n in range(0, 300, 7)))
    for own in (unbroken[lane::3] for lane in range(3)):
        assert [row for row in found if row in own] == [row for row in own if row % 7]


def test_a_window_of_best_fit_in_hand_keeps_its_other_documents_in_place():
    def make(excluded=()):
        stream = rs.resumable([{"input_ids": [n] * (2 + n % 5)} for n in range(100)]).shuffle(0)
        stream = stream.pack(12, strategy="best_fit", window=64, pad_token_id=PADDING)
        return stream.exclude([{"file": "", "offset": n} for n in excluded])

    rows = iter(old := make())
    next(rows)
    (new := make(range(0, 100, 3))).load_state_dict(old.state_dict())
    rest = [[token for token in tokens_of([row]) if token % 3] for row in rows]
    assert [tokens_of([row]) for row in new] == list(filter(None, rest))


def test_map_style_sources_of_a_mix_are_told_apart():
    a, b = ([{"id": start + n} for n in range(4)] for start in (0, 10))

    def mixed(first):
        return rs.mix({"a": first, "b": b}, {"a": 1, "b": 1}, max_epochs=1, lanes=1)

    assert sorted(ids(mixed(rs.resumable(a).exclude({"file": "", "offset": 1})))) == [0, 2, 3, 10, 11, 12, 13]
    documents = mixed(a).documents(None, step=1, global_batch=3)
    assert sorted(ids(mixed(a).exclude(documents)) + [each.row["id"] for each in documents]) == ids(a + b)
    with pytest.raises(rs.ResumableError, match="fits several sources"):
        mixed(a).exclude({"file": "", "offset": 1})


def test_map_style_data_keeps_a_length():
    stream = rs.resumable(range(10)).shuffle(0).exclude([{"file": "", "offset": 3}] * 2)
    assert stream.run.plan.root.known_size.length == len(list(stream)) == 9


def test_origins_of_another_corpus_are_refused(tmp_path):
    (path,) = write_shards(tmp_path, "jsonl", [20])
    stream = rs.resumable(load([path]))
    for origin, message in [
        ({"file": "/elsewhere/a.jsonl", "offset": 0}, "/elsewhere/a.jsonl, which is not among"),
        ({"file": path, "offset": 3}, "is not a row's"),
        ({"file": path, "batch": 0, "offset": 0}, "is not a row's"),
        ({"file": "", "offset": 0}, "map-style data, and this stream has none"),
        ("a text", "is no origin"),
    ]:
        with pytest.raises(rs.ResumableError, match=message):
            stream.exclude([origin])
    assert len(list(stream)) == 20


def test_a_state_does_not_grow_with_the_list():
    stream = rs.resumable(range(10**7)).exclude({"file": "", "offset": n} for n in range(0, 10**5, 2))
    assert list(islice(stream, 3)) == [1, 3, 5] and len(str(stream.state_dict())) < 2000
