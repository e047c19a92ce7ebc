"""Random pipelines against an unbroken run and against `datasets`, and the hard cases by name."""

import json
import os
import random
from collections import Counter
from functools import partial, reduce
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from datasets import concatenate_datasets, interleave_datasets
from torch.utils.data import DataLoader

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import FORMATS, NEW_DATASETS, flat, ids, load, make_rows, text_rows, write_shards
from tests.support.iterables import Counting
from tests.support.marks import (
    blurs_a_schedule,
    has_empty_shares,
    leaves_shards_in_order,
    numbers_all_rows,
    quick_first,
    shares_files,
)
from tests.support.tokens import by_words, worded

STRATEGIES = ["first_exhausted", "all_exhausted", *["all_exhausted_without_replacement"] * NEW_DATASETS]
KINDS = [kind for kind in FORMATS if kind not in ("txt", "tar")] + ["jsonl.gz", "csv.zst"]


def noisy(row):
    return {"noise": random.random() + float(np.random.randn()) + float(torch.rand(()))}


def uneven(batch):
    kept = [i for i in batch["id"] for _ in range(i % 3)]
    return {"id": kept, "text": ["again"] * len(kept)}


def tokens(row):
    return {"input_ids": [row["id"]] * (row["id"] % 23)}


def random_pipeline(rng, folder):
    """A dataset, whether its order is that of `datasets`, and whether its rows are, on any lanes."""

    def source(prefix, start):
        sizes = [rng.randint(1, 25) for _ in range(rng.randint(1, 4))]
        return load(write_shards(folder, rng.choice(KINDS), sizes, start, prefix)).select_columns(["id", "text"])

    dataset, ordered, same_rows = source("a", 0), True, True
    for number in range(rng.randint(1, 4)):
        stage = rng.choice(
            ["shuffle", "shuffle", "uneven", "filter", "noise", "mix", "concat", "take", "skip", "repeat"]
        )
        if stage == "shuffle":
            dataset, ordered = dataset.shuffle(seed=rng.randrange(9), buffer_size=rng.choice([1, 3, 10, 500])), False
        elif stage == "uneven":
            dataset = dataset.map(uneven, batched=True, batch_size=rng.randint(1, 9))
        elif stage == "filter":
            dataset = dataset if NEW_DATASETS else dataset.map(dict)  # `datasets` 4 cannot filter twice in a row
            dataset = dataset.filter(lambda row, n: row["id"] % n == 1, fn_kwargs={"n": rng.choice([2, 10])})
        elif stage == "noise":
            dataset, ordered = dataset.map(lambda row: {"text": str(noisy(row))}), False
        elif stage == "repeat":
            dataset = dataset.repeat(2)
        elif stage in ("take", "skip") and ordered and same_rows:
            dataset = getattr(dataset, stage)(rng.randint(0, 20))
        elif stage in ("mix", "concat"):
            other = source(f"b{number}", 1000 * (number + 1))
            features = datasets.Features(id=datasets.Value("int64"), text=datasets.Value("string"))
            parts = [dataset.cast(features), other.cast(features)]
            weights = rng.choice([None, [0.7, 0.3]])
            if stage == "concat":
                dataset = concatenate_datasets(parts)
            else:
                dataset = interleave_datasets(parts, weights, 5, stopping_strategy=rng.choice(STRATEGIES))
                ordered, same_rows = ordered and not weights, False
    return dataset, ordered, same_rows


@pytest.mark.parametrize("seed", quick_first(40, range(120)))
@shares_files
@has_empty_shares
@numbers_all_rows
@leaves_shards_in_order
def test_random_pipelines(tmp_path, seed, small_reads):
    rng = random.Random(seed)
    small_reads(rng.choice([30, 200, 1 << 16]))
    dataset, ordered, same_rows = random_pipeline(rng, tmp_path)
    lanes, packed = rng.choice([1, 1, 2, 3, 8]), rng.random() < 0.25

    def make():
        stream = rs.resumable(dataset, lanes=lanes)
        return stream.map(tokens).pack(7, eos_token_id=-1, position_ids=True) if packed else stream

    count = sum(1 for _ in make())
    rows = assert_resumes(make, stops=[count, *rng.sample(range(count), min(count, 12))])
    if not packed and ordered and lanes == 1:
        assert rows == list(dataset)
    elif not packed and same_rows:
        assert Counter(ids(rows)) == Counter(ids(rs.resumable(dataset)))


def random_recipe(rng, folder):
    """A function that makes a stream of the stages that `datasets` lacks, on a given number of lanes."""

    def source(number):
        files = write_shards(folder, rng.choice(KINDS), [rng.randint(2, 15), 9], 1000 * number, f"s{number}", worded(5))
        stream = rs.resumable(rng.choice([load(files), load(files).skip(3), Counting(range(20)), make_rows(20)]))
        stream = stream.map(lambda row: {"text": row.get("text", "1 2")}).select_columns(["id", "text"])
        stream = stream.shuffle(number, buffer_size=rng.choice([3, 50])) if rng.random() < 0.5 else stream
        return stream.rename_column("text", "body").tokenize(by_words, "body")

    sources = {str(number): source(number) for number in range(rng.randint(1, 3))}
    points = {count: {name: rng.choice([1, 2, 9]) for name in sources} for count in (0, rng.randint(1, 40), 200)}
    options = {"by": rng.choice(["rows", "tokens"]), "max_epochs": {name: rng.randint(1, 3) for name in sources}}
    schedule, overflow = rs.Schedule(points, ramp=rng.random() < 0.5), rng.choice(["split", "truncate", "drop"])
    stages = [
        *rng.sample(
            [lambda s: s.shuffle(1, buffer_size=7), lambda s: s.filter(lambda row: row["id"] % 3)], rng.randint(0, 2)
        ),
        rng.choice([lambda s: s, lambda s: s.pack(9, overflow=overflow, eos_token_id=0, pad_token_id=0)]),
        rng.choice([lambda s: s, lambda s: s.pack(11, strategy="best_fit", window=3, overflow=overflow)]),
        rng.choice([lambda s: s, lambda s: s.batch(3), lambda s: s.with_format("torch")]),
    ]
    return lambda lanes: reduce(lambda s, stage: stage(s), stages, rs.mix(sources, schedule, **options, lanes=lanes))


@pytest.mark.parametrize("seed", quick_first(10, range(int(os.environ.get("RECIPES", 30)))))
@shares_files
@blurs_a_schedule
def test_random_recipes_in_tokens(tmp_path, seed, small_reads):
    rng = random.Random(seed)
    small_reads(rng.choice([200, 1 << 16]))
    make = partial(random_recipe(rng, tmp_path), rng.choice([1, 2, 3, 8]))
    unbroken, resumed = make(), make()
    count = sum(1 for _ in unbroken)
    assert_resumes(make, stops=[count, *rng.sample(range(count), min(count, 5))])
    list(islice(resumed, count // 2))
    resumed.load_state_dict(resumed.state_dict())
    assert sum(1 for _ in resumed) == count - count // 2
    assert (resumed.progress().sources, resumed.progress().pack) == (
        unbroken.progress().sources,
        unbroken.progress().pack,
    )


@pytest.mark.parametrize("buffer_size", [1, 7, 20, 1000])
@pytest.mark.parametrize("lanes", [1, 3])
def test_a_buffer_that_is_filling_full_draining_or_larger_than_the_data(tmp_path, buffer_size, lanes):
    dataset = load(write_shards(tmp_path, "jsonl", [20, 3, 25])).shuffle(seed=0, buffer_size=buffer_size)
    found = ids(assert_resumes(lambda: rs.resumable(dataset, lanes=lanes)))
    assert sorted(found) == list(range(48)) != found


def test_more_rows_fewer_rows_and_random_numbers(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [200, 100])).shuffle(seed=0, buffer_size=30)
    dataset = dataset.filter(lambda row: row["id"] % 10 == 1).map(uneven, batched=True, batch_size=4).map(noisy)
    rows = assert_resumes(lambda: rs.resumable(dataset, lanes=2))
    assert Counter(ids(rows)) == {i: i % 3 for i in range(1, 300, 10) if i % 3}
    assert len({row["noise"] for row in rows}) == len(rows)


def test_the_users_random_generators_are_left_as_they_were(tmp_path):
    stream = rs.resumable(load(write_shards(tmp_path, "jsonl", [40])).map(noisy))

    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [noisy(None), between(), noisy(None), noisy(None)]

    assert draws(lambda: bool(list(stream))) == draws(lambda: True)


def test_pack(tmp_path):
    documents = [{"input_ids": [1, 2]}, {"input_ids": []}, {"input_ids": list(range(10, 19))}, {"input_ids": [3, 4, 5]}]
    rows = assert_resumes(lambda: rs.resumable(documents).pack(4, eos_token_id=0, labels=True, position_ids=True))
    assert [row["input_ids"].tolist() for row in rows] == [
        [1, 2, 0, 0],
        [10, 11, 12, 13],
        [14, 15, 16, 17],
        [18, 0, 3, 4],
        [5, 0, 0, 0],
    ]
    assert [rows[i]["position_ids"].tolist() for i in (0, 3)] == [[0, 1, 2, 0], [0, 1, 0, 1]]
    labels = [[-100, 2, 0, -100], [-100, 0, -100, 4], [-100, 0, -100, -100]]
    assert [rows[i]["labels"].tolist() for i in (0, 3, 4)] == labels
    for wrong, message in (({"text": "a"}, "Tokenize first"), ({"input_ids": [[1]]}, "flat list of token ids")):
        with pytest.raises(rs.ResumableError, match=message):
            list(rs.resumable([wrong]).pack(4))


def test_pack_keeps_each_lanes_last_partial_row(tmp_path):
    dataset = load(write_shards(tmp_path, "parquet", [60, 40])).map(tokens)
    stream = rs.resumable(dataset, lanes=3).pack(16, pad_token_id=-1, labels=False)
    packed = Counter(flat(row["input_ids"].tolist() for row in stream))
    assert 0 < packed.pop(-1) < 3 * 16 and packed == Counter(flat(row["input_ids"] for row in dataset))


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "feather.arrow"])
@shares_files
def test_a_mix_holds_its_ratio_when_a_source_is_one_small_file(tmp_path, lanes, kind):
    big, small = (
        write_shards(tmp_path, "parquet", [2000] * 8, group=500),
        write_shards(tmp_path, kind, [2000], 10**6, "s", group=1000),
    )
    found = ids(rs.resumable(interleave_datasets([load(big), load(small)], [0.8, 0.2], seed=0), lanes=lanes))
    assert len(set(found)) == len(found) > 9000
    assert sum(i >= 10**6 for i in found) / len(found) == pytest.approx(0.2, abs=0.015)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
@has_empty_shares
def test_a_zero_weight_or_an_empty_source_never_spins(tmp_path, strategy, lanes):
    a, b = load(write_shards(tmp_path, "parquet", [20])), load(write_shards(tmp_path, "parquet", [9], 50, "b"))
    zero = interleave_datasets([a, b], [1.0, 0.0], seed=0, stopping_strategy=strategy)
    assert sorted(ids(rs.resumable(zero, lanes=lanes))) == list(range(20))
    nothing = b.filter(lambda row: False)
    found = ids(
        rs.resumable(interleave_datasets([a, nothing], [0.5, 0.5], seed=0, stopping_strategy=strategy), lanes=lanes)
    )
    assert len(found) < 20 if strategy == "first_exhausted" else sorted(found) == list(range(20))
    assert list(rs.resumable(nothing.repeat(None), lanes=lanes)) == []


@pytest.mark.parametrize("lanes", [2, 5, 30])
@pytest.mark.parametrize("kind", [*FORMATS, "jsonl.gz", "txt.zst"])
@shares_files
def test_an_even_deal_holds_each_row_once(tmp_path, kind, lanes):
    stream = rs.resumable(load(write_shards(tmp_path, kind, [70, 3, 30])).repeat(None), lanes=lanes)
    first_lap = []
    for row in islice(stream, 20 * 103):
        positions = [lane["position"]["at"] for lane in stream.state_dict()["lanes"].values()]
        first_lap += ids([row]) if positions[stream.state_dict()["turn"] - 1]["lap"] == 0 else []
        if all(position is None or position["lap"] for position in positions) and len(first_lap) >= 103:
            break
    assert sorted(first_lap) == list(range(103))


BEFORE = {
    "nothing": lambda d: d,
    "filter": lambda d: d.filter(lambda row: row["id"] % 3),
    "random filter": lambda d: d.filter(lambda row: random.random() < 0.7),
    "two batch sizes": lambda d: d.filter(lambda row: row["id"] % 7).map(dict, batched=True, batch_size=5),
    "concatenate": lambda d: concatenate_datasets([d.take(4), d.skip(4)]),
}


@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("kind", quick_first(1, ["jsonl", "parquet", "csv.gz", "feather.arrow"]))
@shares_files
@numbers_all_rows
@leaves_shards_in_order
def test_skip_never_yields_a_row_of_take(tmp_path, kind, before):
    dataset = BEFORE[before](load(write_shards(tmp_path, kind, [14, 30, 20])))
    for count in (1, 14, 19):
        held_out = set(ids(rs.resumable(dataset.take(count))))
        assert len(held_out) == count
        for lanes, epoch in ((1, 0), (3, 0), (3, 1), (8, 2)):
            take, rest = (
                rs.resumable(each.shuffle(seed=0, buffer_size=5), lanes=lanes)
                for each in (dataset.take(count), dataset.skip(count))
            )
            take.set_epoch(epoch), rest.set_epoch(epoch)
            others = ids(rest)
            assert set(ids(take)) == held_out and not held_out & set(others) and len(set(others)) == len(others)
            assert before == "random filter" or sorted([*held_out, *others]) == ids(dataset)


def test_skip_is_resolved_once(server):
    paths = write_shards(server.root, "jsonl", [50, 50, 50])
    dataset = load(server.urls(paths)).map(dict, batched=True, batch_size=10).skip(60)
    stream = rs.resumable(dataset, lanes=2)
    rows = iter(stream)
    list(islice(rows, 70))
    resumed, state, rest = rs.resumable(dataset), stream.state_dict(), ids(rows)
    resumed.load_state_dict(state)  # this samples the files
    server.reset()
    assert ids(resumed) == rest and "part-000.jsonl" not in server.opened()


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@shares_files
def test_take_and_skip_after_a_shuffle(tmp_path, kind):
    dataset = load(write_shards(tmp_path, kind, [3, 40])).shuffle(seed=0, buffer_size=5)
    with pytest.raises(rs.ResumableError, match="Split before you shuffle"):
        rs.resumable(dataset.skip(3))
    with pytest.warns(rs.ResumableWarning, match="global order"):
        found = assert_resumes(lambda: rs.resumable(dataset.take(30), lanes=4))
    assert found == list(rs.resumable(dataset, lanes=4))[:30]


def test_the_streams_own_stages_are_the_translated_ones(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [20, 20]))

    def build(each):
        return each.take(30).shuffle(seed=2, buffer_size=6).map(noisy).filter(lambda row: row["id"] % 4).repeat(2)

    assert list(build(rs.resumable(dataset, lanes=2))) == list(rs.resumable(build(dataset), lanes=2))


class Items:
    def __init__(self, count):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return index, torch.rand(2)


def test_map_style_data_is_fully_shuffled_and_loads_nothing_that_was_passed():
    rows = assert_resumes(lambda: rs.resumable(Items(37), lanes=3).shuffle(seed=0))
    order = [index for index, _ in rows]
    assert sorted(order) == list(range(37)) and order == [i for i, _ in rs.resumable(Items(37)).shuffle(seed=0)]
    stream, items = rs.resumable(Items(10**12)).shuffle(seed=0), Items(10**12)
    passed = [index for index, _ in islice(stream, 2000)]
    assert max(passed) > 9 * 10**11 and min(passed) < 10**11
    resumed = rs.resumable(items).shuffle(seed=0)
    resumed.load_state_dict(stream.state_dict())
    assert [next(iter(resumed))[0]] == items.loaded and items.loaded[0] not in passed


def test_a_datasets_table():
    table = datasets.Dataset.from_list(make_rows(70))
    assert assert_resumes(lambda: rs.resumable(table, lanes=2)) == list(table)
    assert isinstance(next(iter(rs.resumable(table.with_format("torch"))))["id"], torch.Tensor)


def test_origins(tmp_path):
    files = write_shards(tmp_path, "jsonl", [9, 9])
    dataset = load(files).shuffle(seed=0, buffer_size=4).filter(lambda row: list(row) == ["id", "text"]).map(tokens)
    stream = rs.resumable(dataset.select_columns(["id", "input_ids"]), lanes=2, origin_column="origin")

    def id_at(origin):
        with open(origin["file"], "rb") as file:
            file.seek(origin["offset"])
            return json.loads(file.readline())["id"]

    rows = list(stream)
    assert len(rows) == 18 and all(id_at(row["origin"]) == row["id"] for row in rows)
    packed = stream.pack(20, pad_token_id=-1)
    batches = list(rs.ResumableLoader(packed, batch_size=2))
    pairs = [pair for batch in batches for pair in zip(batch["input_ids"], batch["origin"], strict=True)]
    assert [origins for _, origins in pairs] == [row["origin"] for row in DataLoader(packed, None, collate_fn=dict)]
    for row, origins in pairs:
        assert [each for each in dict.fromkeys(row.tolist()) if each >= 0] == [id_at(origin) for origin in origins]


def test_resume_cost_does_not_depend_on_progress(server):
    urls = server.urls(write_shards(server.root, "jsonl", [5000] * 4, rows=text_rows))
    calls = []

    def tokenize(batch):
        calls.append(len(batch["text"]))
        return {"input_ids": [list(text.encode()[::4]) for text in batch["text"]]}  # about as many as GPT-2 gives

    def make(buffer_size=1000):
        return rs.resumable(
            dataset.shuffle(seed=0, buffer_size=buffer_size).map(tokenize, batched=True, batch_size=300)
        ).pack(512)

    def first_batch(state):
        stream = make()
        server.settle(), server.reset(), calls.clear()
        if state:
            stream.load_state_dict(state)
        list(islice(stream, 8))
        return server.settle(), len(calls)

    dataset = load(urls, features=datasets.Features(id=datasets.Value("int64"), text=datasets.Value("string")))
    stream = make()
    states = [stream.state_dict() for number, _ in enumerate(stream) if number % 16 == 0]
    cold = first_batch(None)
    for share in (0.01, 0.05, 0.5, 0.99):  # at 5% and 50% a batch straddles two windows
        state = states[int(share * len(states))]
        fetched, tokenized = first_batch(state)
        assert fetched <= 2 * cold[0] and tokenized <= 2 * cold[1]
        assert len(json.dumps(state)) < 6000
    large = make(10_000)
    next(iter(large))
    assert len(json.dumps(large.state_dict())) < 8000
