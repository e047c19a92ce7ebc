"""Going on with other stages."""

import logging
import random
from collections import Counter
from itertools import islice

import datasets
import numpy as np
import pytest
from datasets import concatenate_datasets, interleave_datasets

import resumable_streams as rs
from resumable_streams.ledger.writer import enter
from resumable_streams.testing import assert_resumes
from tests.support.data import NEW_DATASETS, encode, flat, ids, load, make_rows, through_json, write_shards
from tests.support.marks import leaves_shards_in_order, numbers_all_rows, shares_files, skips_over_1_percent
from tests.support.recipes import EVERYTHING, reports


def stopped(stream, count):
    return list(islice(stream, count)), through_json(stream.state_dict())


def loaded(stream, state, allow=EVERYTHING):
    stream.load_state_dict(state, allow=allow)
    return stream


def odd(row):
    return row["id"] % 2


def length(batch):
    return {"length": [len(text) for text in batch["text"]]}


@pytest.fixture
def dataset(tmp_path):
    return load(write_shards(tmp_path, "jsonl", [40, 25, 35]))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.shuffle(seed=0, buffer_size=9).map(dict), r"run: map\(dict\) was added\. "),
        (lambda d: d.filter(odd).shuffle(seed=0, buffer_size=9), r"run: filter\(odd\) was added\. "),
        (lambda d: d.shuffle(seed=1, buffer_size=9), r"run: seed of shuffle was 0 and is 1 now\. "),
        (lambda d: d, r"run: shuffle\(seed=0, buffer_size=9\) was removed\. "),
        (lambda d: d.shuffle(seed=0, buffer_size=9).repeat(2), r"run: repeat\(num_times=2\) was added\. "),
    ],
)
def test_a_refusal_names_the_edit_and_the_allow_and_changes_nothing(dataset, edit, message):
    def build(dataset):
        return rs.resumable(dataset.map(length, batched=True, batch_size=64))

    _, state = stopped(build(dataset.shuffle(seed=0, buffer_size=9)), 13)
    own, own_state = stopped(build(edit(dataset)), 5)
    stream = loaded(build(edit(dataset)), own_state, ())
    with pytest.raises(rs.StateMismatchError, match=message + r'.*allow={"pipeline"}'):
        stream.load_state_dict(state)
    assert own + list(stream) == list(build(edit(dataset)))


def test_a_refusal_names_every_allow_that_is_needed(tmp_path):
    a, b = write_shards(tmp_path / "a", "jsonl", [20, 20]), write_shards(tmp_path / "b", "jsonl", [30], 100)
    _, state = stopped(rs.resumable(interleave_datasets([load(a[:1]), load(b)], [0.5, 0.5], seed=0)), 5)
    stream = rs.resumable(interleave_datasets([load(a), load(b)], [0.2, 0.8], seed=0).filter(odd), lanes=2)
    with pytest.raises(rs.StateMismatchError, match=r'allow={"pipeline", "lanes", "files", "weights"}'):
        stream.load_state_dict(state, allow={"files"})


def test_a_load_logs_what_differs(dataset, caplog):
    def build(size):
        return rs.resumable(dataset, lanes=2).map(lambda row: {"input_ids": [row["id"]] * 10}).pack(size)

    _, state = stopped(build(4), 4)
    with caplog.at_level(logging.WARNING, "resumable_streams"):
        loaded(build(8), state)
    assert "length of pack was 4 and is 8 now" in caplog.text and "2 documents go on at their next token" in caplog.text


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("stop", [1, 17, 30])
def test_a_filter_that_changes_under_its_old_name(dataset, lanes, stop):
    def build(dropped):
        kept = dataset.filter(lambda row: row["id"] % 2 != dropped or row["id"] % 4 > 1)
        return rs.resumable(kept.shuffle(seed=0, buffer_size=12), lanes=lanes)

    seen, state = stopped(build(0), stop)  # both keep three of every four rows, so no count shows the change
    counts = Counter(ids(seen) + ids(loaded(build(1), state, {"pipeline"})))
    assert max(counts.values()) == 1 and all(counts[row] for row in range(100) if row % 4 > 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: {name: values[::-1] for name, values in batch.items()},
        lambda batch: {"id": sorted(batch["id"], key=lambda row: row % 3), "text": [""] * len(batch["id"])},
    ],
)
def test_a_batched_map_that_reorders_its_rows_loses_none(dataset, function):
    seen, state = stopped(rs.resumable(dataset.map(function, batched=True, batch_size=10)), 14)
    with reports() as reported:
        rest = ids(loaded(rs.resumable(dataset), state))
    assert (sorted(ids(seen[:10])), rest, reported) == (list(range(10)), list(range(10, 100)), [10])


def test_a_batched_map_that_keeps_the_row_count_by_chance_loses_none(dataset):
    def regroup(batch):  # the first batch shrinks, and in later ones all outputs come from the last input
        return {"made": batch["id"][:3] if batch["id"][0] == 0 else [-batch["id"][-1]] * len(batch["id"])}

    _, state = stopped(
        rs.resumable(dataset).map(regroup, batched=True, batch_size=10, remove_columns=["id", "text"]), 7
    )
    assert ids(loaded(rs.resumable(dataset), state)) == list(range(10, 100))


def test_outputs_that_a_filter_drops_do_not_keep_their_batch_open(dataset):
    def twice(batch):
        return {"id": batch["id"] * 2, "copy": [0] * len(batch["id"]) + [1] * len(batch["id"])}

    stream = rs.resumable(dataset).map(twice, batched=True, batch_size=2, remove_columns="text")
    seen, state = stopped(stream.filter(lambda row: not row["copy"]), 6)
    assert ids(seen) + ids(loaded(rs.resumable(dataset), state)) == list(range(100))


@skips_over_1_percent
@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz"])
@shares_files
def test_other_columns_make_other_rows_bad_and_renumber_none(tmp_path, kind, lanes):
    rows = [{"id": i, "score": "bad" if i % 5 == 3 else i} for i in range(120)]
    (path := tmp_path / f"part.{kind}").write_bytes(encode(rows, kind))
    dataset = load(path, features=datasets.Features(id=datasets.Value("int64"), score=datasets.Value("int64")))

    def build(dataset):
        return rs.resumable(dataset.shuffle(seed=0, buffer_size=30), lanes=lanes, on_bad_row="skip")

    seen, state = stopped(build(dataset), 40)
    counts = Counter(ids(seen) + ids(loaded(build(dataset.select_columns("id")), state)))
    assert max(counts.values()) == 1 and all(counts[row] for row in range(120) if row % 5 != 3)


def test_a_source_becomes_part_of_a_mix_and_leaves_it_again(dataset, tmp_path):
    other = load(write_shards(tmp_path / "other", "parquet", [500], 1000))
    alone = dataset.shuffle(seed=0, buffer_size=10)
    first, state = stopped(rs.resumable(alone, lanes=2), 30)
    mixed = interleave_datasets([other, alone], [0.5, 0.5], seed=0, stopping_strategy="all_exhausted")
    second, state = stopped(loaded(rs.resumable(mixed), state, {"pipeline"}), 40)
    found = ids(first + second) + ids(loaded(rs.resumable(alone), state, {"pipeline"}))
    assert sorted(row for row in found if row < 1000) == list(range(100)) and max(found) >= 1000


def test_sources_that_are_split_or_joined_go_on_file_by_file(tmp_path):
    files = write_shards(tmp_path, "jsonl", [20] * 4)
    first, state = stopped(rs.resumable(load(files).shuffle(seed=0, buffer_size=9), lanes=2), 25)
    halves = concatenate_datasets(
        [load(files[2:]), load(files[:2]).filter(odd), load(files[:2]).filter(lambda row: not odd(row))]
    )
    second, state = stopped(loaded(rs.resumable(halves), state), 10)
    assert sorted(ids(first + second) + ids(loaded(rs.resumable(halves), state))) == list(range(80))
    first, state = stopped(rs.resumable(interleave_datasets([load(files[:1]), load(files[1:])])), 25)
    assert sorted(ids(first) + ids(loaded(rs.resumable(load(files)), state))) == list(range(80))


@pytest.mark.parametrize("lanes", [(1, 1, 1), (1, 3, 2), (4, 4, 1)])
def test_the_laps_of_an_endless_mix_go_on(tmp_path, lanes):
    small, large = (
        load(write_shards(tmp_path / "s", "jsonl", [12, 12])),
        load(write_shards(tmp_path / "l", "jsonl", [900], 1000)),
    )
    found, state = [], None
    for count, weight in zip(lanes, (0.5, 0.8, 0.3)):
        parts = [small.shuffle(seed=0, buffer_size=5), large]
        stream = rs.resumable(
            interleave_datasets(parts, [weight, 1 - weight], seed=0, stopping_strategy="all_exhausted"), lanes=count
        )
        rows, state = stopped(loaded(stream, state) if state else stream, 110)
        found += ids(rows)
    counts = Counter(row for row in found if row < 1000)
    assert len(counts) == 24 and min(counts.values()) > 5 and max(counts.values()) - min(counts.values()) <= max(lanes)
    rest = ids(loaded(rs.resumable(large), state))
    assert sorted([row for row in found if row >= 1000] + rest) == list(range(1000, 1900))


def test_a_change_draws_new_random_numbers(dataset):
    def build(size):
        return rs.resumable(dataset).shuffle(seed=0, buffer_size=size).map(lambda row: {"noise": random.random()})

    seen, state = stopped(build(5), 20)
    assert len({row["noise"] for row in [*seen, *loaded(build(6), state)]}) == 100


def test_the_next_epoch_is_that_of_a_run_that_began_with_the_new_pipeline(dataset):
    _, state = stopped(rs.resumable(dataset, lanes=2), 20)
    streams = [rs.resumable(dataset.shuffle(seed=3, buffer_size=7).filter(odd), lanes=3) for _ in range(2)]
    loaded(streams[0], state)
    for stream in streams:
        stream.set_epoch(1)
    assert list(streams[0]) == list(streams[1])


def test_progress_goes_on_through_a_change(tmp_path, small_reads):
    small_reads(100)
    dataset = load(write_shards(tmp_path, "jsonl", [300, 300]))
    before = rs.resumable(dataset, lanes=2)
    _, state = stopped(before, 240)
    after = loaded(rs.resumable(dataset.map(dict), lanes=3), state)
    assert after.progress().rows == 240 and after.progress().share == pytest.approx(before.progress().share, abs=0.01)
    assert len(list(after)) == 360 and after.progress().share == pytest.approx(1, abs=0.002)


LEAKS = {
    "a shorter skip": (lambda d: d.skip(10), lambda d: d.skip(5)),
    "no skip": (lambda d: d.skip(10), lambda d: d),
    "a new skip": (lambda d: d, lambda d: d.skip(10)),
    "a longer take": (lambda d: d.take(50), lambda d: d.take(60)),
    "a filter before the skip": (lambda d: d.skip(10), lambda d: d.filter(odd).skip(10)),
    "no filter before the skip": (lambda d: d.filter(odd).skip(10), lambda d: d.skip(10)),
    "another filter before the skip": (lambda d: d.filter(odd).skip(10), lambda d: d.filter(bool).skip(10)),
    "the hold-out as a source": (lambda d: d.skip(10), lambda d: concatenate_datasets([d.skip(10), d.take(10)])),
    "a filter before one by index": (
        lambda d: d.filter(lambda row, index: index % 9, with_indices=True),
        lambda d: d.map(dict).filter(odd).filter(lambda row, index: index % 9, with_indices=True),
    ),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_change_that_would_leak_a_hold_out_is_refused(dataset, name):
    before, after = LEAKS[name]
    _, state = stopped(rs.resumable(before(dataset)), 7)
    with pytest.raises(rs.StateMismatchError, match="leak a hold-out"):
        loaded(rs.resumable(after(dataset)), state)


@pytest.mark.parametrize("lanes", [1, 3])
@numbers_all_rows
def test_a_filter_before_a_skip_that_changes_under_its_old_name_is_refused(dataset, lanes):
    def build(modulus):
        return rs.resumable(dataset.filter(lambda row: row["id"] > 20 or row["id"] % modulus).skip(12), lanes=lanes)

    seen, state = stopped(build(2), 60)
    assert seen + list(loaded(build(2), state)) == list(build(2))
    with pytest.raises(rs.StateMismatchError, match="leak a hold-out"):
        loaded(build(5), state)


SELECTIONS = {
    "skip": lambda d: d.skip(13),
    "take": lambda d: d.take(71),
    "skip and take": lambda d: d.skip(5).take(80),
    "skip after a filter": lambda d: d.filter(odd).skip(6),
    "take after a filter": lambda d: d.filter(odd).take(41),
    "a filter by index": lambda d: d.filter(lambda row, index: index % 4, with_indices=True),
    "a column by index": lambda d: d.add_column("n", list(range(100))),
    "columns side by side": lambda d: concatenate_datasets([d.select_columns("id"), d.select_columns("text")], axis=1),
}


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv.gz"])
@pytest.mark.parametrize("name", SELECTIONS)
@numbers_all_rows
@shares_files
@leaves_shards_in_order
def test_rows_that_are_chosen_by_number_stay_the_same(tmp_path, small_reads, kind, name):
    small_reads(150)
    dataset = SELECTIONS[name](load(write_shards(tmp_path, kind, [40, 25, 35])))
    other = load(write_shards(tmp_path / "other", "jsonl", [50], 1000))
    for lanes in ([1, 3, 2, 2, 4], [4, 1, 1, 5, 1]):
        found, state = [], None
        for each, count in zip(
            [dataset, dataset.shuffle(seed=0, buffer_size=6), other, dataset.map(dict), dataset], lanes
        ):
            stream = rs.resumable(each, lanes=count)
            rows, state = stopped(loaded(stream, state) if state else stream, 7)
            found += rows if each is not other else []
        found += assert_resumes(
            lambda count=count, state=state: loaded(rs.resumable(dataset, lanes=count), state), stops=[3]
        )
        assert sorted(found, key=lambda row: row["id"]) == list(dataset)


@pytest.mark.parametrize("lanes", [(1, 1, 1), (3, 3, 2), (2, 4, 1)])
@pytest.mark.parametrize("allow", [{"lanes", "files"}, EVERYTHING])
@numbers_all_rows
@leaves_shards_in_order
def test_a_map_with_indices_gives_each_row_its_own_through_changes(tmp_path, small_reads, lanes, allow):
    small_reads(100)
    files, found, state = write_shards(tmp_path, "jsonl", [30, 25, 35]), [], None
    for count, present, stop in zip(lanes, (files[:2], files, files), (17, 19, None)):
        dataset = load(present).map(lambda row, index: {"index": index}, with_indices=True)
        stream = rs.resumable(dataset.shuffle(seed=0, buffer_size=4), lanes=count)
        rows, state = stopped(loaded(stream, state, allow) if state else stream, stop)
        found += rows
    assert sorted((row["id"], row["index"]) for row in found) == [(row, row) for row in range(90)]


@pytest.mark.filterwarnings("ignore:take.* counts along the global order")
@pytest.mark.parametrize(("count", "lanes"), [(60, 2), (60, 5), (75, 3)])
def test_a_take_after_a_shuffle_keeps_its_count(dataset, count, lanes):
    def build(count, lanes, size):
        return (
            rs.resumable(dataset, lanes=lanes)
            .shuffle(seed=0, buffer_size=size)
            .take(count)
            .shuffle(seed=1, buffer_size=8)
        )

    seen, state = stopped(build(60, 2, 5), 21)
    found = ids(seen) + ids(loaded(build(count, lanes, 9), state))
    assert len(found) == len(set(found)) == count


@pytest.mark.skipif(not NEW_DATASETS, reason="needs batch(by_column=)")
@numbers_all_rows
@pytest.mark.parametrize("lanes", [1, 3])
def test_batches_by_column_on_other_lanes(dataset, small_reads, lanes):
    small_reads(100)
    grouped = dataset.map(lambda row: {"group": row["id"] // 4}).batch(by_column="group")
    seen, state = stopped(rs.resumable(grouped, lanes=lanes), 8)
    rest = list(loaded(rs.resumable(grouped, lanes=2), state, {"lanes"}))
    assert sorted(flat(row["id"] for row in seen + rest)) == list(range(100))


def test_map_style_data_is_shuffled_from_the_change_on():
    rows = make_rows(500)
    seen, state = stopped(rs.resumable(rows, lanes=2).map(dict), 37)
    rest = ids(assert_resumes(lambda: loaded(rs.resumable(rows).shuffle(seed=0), state), stops=[0, 5, 100]))
    assert sorted(ids(seen) + rest) == list(range(500)) and max(rest[:40]) > 400
    with pytest.raises(rs.StateMismatchError, match="had 500 items when this state was saved and has 499 now"):
        loaded(rs.resumable(rows[1:]), state)


@pytest.mark.parametrize("reader", [iter, rs.ResumableLoader])
def test_a_state_at_every_step_adds_up_each_row_only_a_few_times(tmp_path, monkeypatch, reader):
    entered = []

    def counting(ledger, updates):
        entered.append(len(updates))
        enter(ledger, updates)

    monkeypatch.setattr("resumable_streams.state.lazy_ledger.enter", counting)
    stream = rs.resumable(load(write_shards(tmp_path, "jsonl", [300, 300]))).shuffle(seed=0, buffer_size=100)
    stream = stream.map(lambda row: {"input_ids": [row["id"]] * 3}).pack(3)
    rows = reader(stream)
    for _ in rows:
        (stream if reader is iter else rows).state_dict()
    assert 600 <= sum(entered) <= 3 * 600


def state_after(count, stream):
    return stopped(stream, count)[1]


@pytest.mark.parametrize("allow", [None, EVERYTHING])
@pytest.mark.parametrize("first_seed", [0, None])
def test_a_table_in_another_order_is_refused(allow, first_seed):
    table = datasets.Dataset.from_list(make_rows(100))
    state = state_after(50, rs.resumable(table if first_seed is None else table.shuffle(seed=first_seed)))
    with pytest.raises(rs.StateMismatchError, match=r"in another order .* after wrapping"):
        rs.resumable(table.shuffle(seed=1)).load_state_dict(state, allow=allow)


@pytest.mark.parametrize("make", [datasets.Dataset.from_list, lambda rows: np.array([[row["id"]] for row in rows])])
def test_other_map_style_data_of_the_same_length_is_noticed(make):
    state = state_after(50, rs.resumable(make(make_rows(100))))
    rs.resumable(make(make_rows(100))).load_state_dict(state)
    with pytest.raises(rs.StateMismatchError, match="holds other values"):
        rs.resumable(make(make_rows(100, 500))).load_state_dict(state)


def test_a_shuffled_table_may_be_mapped_again():
    table = datasets.Dataset.from_list(make_rows(100)).shuffle(seed=0)
    stream = rs.resumable(table.map(lambda row: {"text": "other"}))
    stream.load_state_dict(state_after(50, rs.resumable(table)), allow={"pipeline"})
    assert ids(stream) == ids(table)[50:]


def test_a_source_is_replaced_by_one_of_another_format_in_its_folder(tmp_path):
    state = state_after(5, rs.resumable(load(write_shards(tmp_path, "jsonl", [20]))))
    stream = rs.resumable(load(write_shards(tmp_path, "parquet", [9], 100, "books")))
    with pytest.raises(
        rs.StateMismatchError, match=r"books-000.parquet is a new source; .*part-000.jsonl is no longer"
    ):
        stream.load_state_dict(state)
    with pytest.raises(ValueError, match="kinds of change"):
        stream.load_state_dict(state, allow=True)
    stream.load_state_dict(state, allow={"files", "pipeline"})
    assert ids(stream) == list(range(100, 109))


def test_a_refused_hold_out_names_both_selections(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [20]))
    with pytest.raises(rs.StateMismatchError, match=r"rows from 5 on were read .* rows from 7 on would be"):
        rs.resumable(dataset.skip(7)).load_state_dict(state_after(2, rs.resumable(dataset.skip(5))), EVERYTHING)
