"""The stream under torchdata's own loader, and its state."""

import copy
import io
import json
import pickle
import shutil
from itertools import islice

import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import batch_ids, flat, ids, load, through_json, write_shards
from tests.support.marks import quick_first, shares_files


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [5, 1, 7])


def through_torch(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def stop_workers(loader):
    if loader.num_workers:
        loader._iterator._shutdown_workers()


def state_after(stream, count):
    list(islice(stream, count))
    return stream.state_dict()


@pytest.mark.parametrize(
    ("kind", "workers", "options"),
    quick_first(
        3,
        [
            ("jsonl", 0, {}),
            ("jsonl", 2, {}),
            ("parquet", 2, {"persistent_workers": True}),
            ("csv.gz", 4, {}),
            ("arrow", 2, {}),
            ("txt", 4, {}),
        ],
    ),
)
@shares_files
def test_resume_from_every_batch(tmp_path, kind, workers, options):
    dataset = load(write_shards(tmp_path, kind, [5, 1, 7]))

    def make():
        return StatefulDataLoader(rs.resumable(dataset), batch_size=1, num_workers=workers, collate_fn=ids, **options)

    loader = make()
    states, unbroken = [copy.deepcopy(loader.state_dict())], []
    for batch in loader:
        unbroken += batch
        states.append(loader.state_dict())
    stop_workers(loader)
    assert sorted(unbroken) == list(range(13))
    for stop, state in enumerate(states):
        loader = make()
        loader.load_state_dict(through_torch(through_json(state)))
        assert flat(loader) == unbroken[stop:]
        stop_workers(loader)


def test_spawned_workers_take_lambdas(files):
    def make(context):
        stream = rs.resumable(load(files).shuffle(seed=1, buffer_size=4).map(lambda row: {"id": row["id"] * 2}))
        return StatefulDataLoader(stream, batch_size=2, num_workers=2, multiprocessing_context=context)

    unbroken, loader = batch_ids(make("fork")), make("fork")
    head, state = batch_ids(islice(loader, 3)), loader.state_dict()
    stop_workers(loader)
    resumed = make("spawn")
    resumed.load_state_dict(state)
    assert head + batch_ids(resumed) == unbroken


@pytest.mark.parametrize("workers", [0, 2])
def test_five_resumes_in_a_row_and_straight_after_a_load(files, workers):
    def make():
        return StatefulDataLoader(rs.resumable(load(files).map(dict, batched=True, batch_size=3)), num_workers=workers)

    seen, state = [], {}
    for count in (2, 0, 3, 1, 4, None):
        loader = make()
        loader.load_state_dict(state)
        seen += batch_ids(islice(loader, count)) if count != 0 else []
        state = through_json(loader.state_dict())
        stop_workers(loader)
    assert seen == batch_ids(make())


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_epochs_and_a_second_epoch_resumed_without_set_epoch(files, options):
    def make():
        return StatefulDataLoader(rs.resumable(load(files).shuffle(seed=0, buffer_size=5)), **options)

    loader, epochs = make(), []
    for epoch in range(3):
        loader.dataset.set_epoch(epoch)
        epochs.append([])
        for batch in loader:
            epochs[-1].append(int(batch["id"]))
            if (epoch, len(epochs[-1])) == (1, 6):
                middle = loader.state_dict()
        if epoch == 1:
            end = loader.state_dict()
    stop_workers(loader)
    assert len({tuple(each) for each in epochs}) == 3
    for state, set_first, expected in ((middle, None, epochs[1][6:]), (middle, 0, epochs[1][6:]), (end, 2, epochs[2])):
        loader = make()
        loader.load_state_dict(state)
        if set_first is not None:
            loader.dataset.set_epoch(set_first)
        assert flat(batch_ids(loader)) == expected
        loader.dataset.set_epoch(2)
        assert flat(batch_ids(loader)) == epochs[2]
        stop_workers(loader)


def test_a_loaded_state_is_used_once_also_by_workers(files):
    stream = rs.resumable(load(files), lanes=2)
    state = state_after(stream, 4)
    for options in ({}, {"num_workers": 2}):
        stream.load_state_dict(state)
        assert [len(list(StatefulDataLoader(stream, **options))) for _ in range(2)] == [9, 13]


def test_the_end_of_an_epoch(files):
    stream = rs.resumable(load(files))
    after_last_row = state_after(stream, 13)
    list(stream)
    after_the_end = stream.state_dict()
    stream.load_state_dict(after_last_row)
    assert list(stream) == []
    stream.load_state_dict(after_the_end)
    assert ids(stream) == list(range(13))


def test_the_parent_of_workers_has_no_state(files):
    stream = rs.resumable(load(files))
    list(StatefulDataLoader(stream, num_workers=1))
    with pytest.raises(rs.ResumableError, match=r"loader\.state_dict"):
        stream.state_dict()


def test_ranks_share_the_data_and_refuse_another_world(files):
    streams = [rs.resumable(split_dataset_by_node(load(files), rank, 2)) for rank in range(2)]
    with pytest.warns(rs.ResumableWarning, match="may end on different steps"):
        assert sorted(flat(map(ids, streams))) == list(range(13))
    with pytest.raises(rs.StateMismatchError, match="saved on 2 ranks, not 3"):
        rs.resumable(load(files), rank=0, world_size=3).load_state_dict(streams[0].state_dict())
    with pytest.raises(rs.StateMismatchError, match=r"has the lanes \[0\].*needs \[1\]"):
        streams[1].load_state_dict(streams[0].state_dict())
    with pytest.raises(rs.ResumableError, match="1 lanes cannot feed 2 ranks"):
        iter(rs.resumable(load(files), lanes=1, rank=0, world_size=2))
    with pytest.raises(rs.ResumableError, match="Pass seed="):
        iter(rs.resumable(load(files).shuffle(), rank=0, world_size=2))


def test_idle_workers_are_announced(files):
    loader = rs.ResumableLoader(rs.resumable(load(files), lanes=1), num_workers=2)
    with pytest.warns(rs.ResumableWarning, match="1 lanes for 2 ranks and workers"):
        assert len(list(loader)) == 13


def edited(state, **changes):
    return {**state, **changes}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: None, "not a state of resumable_streams, but a NoneType"),
        (lambda state: {"examples_iterable": {}, "epoch": 0}, "keys .'examples_iterable'"),
        (lambda state: edited(state, version=4), "version 4.*Upgrade"),
        (lambda state: {key: value for key, value in state.items() if key != "lanes"}, r"lacks \['lanes'\]"),
        (lambda state: json.loads(json.dumps(state).replace('"skip": 3', '"skip": 4')), "checksum"),
        (lambda state: edited(state, turn=object()), "malformed"),
    ],
)
def test_a_malformed_state_is_refused_and_changes_nothing(files, damage, message):
    stream = rs.resumable(load(files))
    state = state_after(rs.resumable(load(files)), 3)
    stream.load_state_dict(state)
    with pytest.raises(rs.StateMismatchError, match=message):
        stream.load_state_dict(damage(state))
    assert ids(stream) == list(range(3, 13))


def pipeline(files, seed=0, buffer_size=4, batch_size=3):
    return load(files).shuffle(seed=seed, buffer_size=buffer_size).map(dict, batched=True, batch_size=batch_size)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda files: pipeline(files, seed=1), "seed of shuffle was 0 and is 1 now"),
        (lambda files: pipeline(files, buffer_size=5), "buffer_size of shuffle was 4 and is 5 now"),
        (lambda files: pipeline(files, batch_size=2), r"batch_size of map\(dict\) was 3 and is 2 now"),
        (lambda files: load(files), r"shuffle\(seed=0, buffer_size=4\) was removed; map\(dict\) was removed"),
        (lambda files: pipeline(files[:2]), "part-002.jsonl was there when this state was saved and is gone"),
    ],
)
def test_another_pipeline_is_named(files, other, message):
    state = state_after(rs.resumable(pipeline(files)), 3)
    with pytest.raises(rs.StateMismatchError, match=message):
        rs.resumable(other(files)).load_state_dict(state)


def test_other_lanes_features_and_options_are_named(tmp_path):
    files = write_shards(tmp_path, "parquet", [9])
    state = state_after(rs.resumable(load(files)), 3)
    for stream, message in [
        (rs.resumable(load(files), lanes=2), 'lanes was 1 and is 2 now.*allow={"lanes"}'),
        (rs.resumable(load(files, columns=["id"])), "features were id: int64, text: string and are id: int64 now"),
        (rs.resumable(load(files, filters=[("id", ">", 1)])), "filters of load_dataset was not set"),
    ]:
        with pytest.raises(rs.StateMismatchError, match=message):
            stream.load_state_dict(state)


def test_a_renamed_function_warns_and_one_that_gives_other_rows_is_refused(files):
    def keep_all(row):
        return True

    state = state_after(rs.resumable(load(files).filter(keep_all)), 3)
    stream = rs.resumable(load(files).filter(lambda row: row["id"] > 0))
    with pytest.warns(rs.ResumableWarning, match="keep_all"):
        stream.load_state_dict(state)
    with pytest.raises(rs.StateMismatchError, match=r"\[13, 13\].*\[13, 12\]"):
        list(stream)


def test_a_moved_or_mirrored_copy_fits(files, server):
    state = state_after(rs.resumable(load(files)), 8)
    shutil.move(server.root / "data", server.root / "elsewhere")
    moved = sorted((server.root / "elsewhere").iterdir())
    for copy_of_files in (moved, server.urls(moved)):
        stream = rs.resumable(load(copy_of_files))
        stream.load_state_dict(state)
        assert ids(stream) == list(range(8, 13))


def test_an_unseeded_shuffle_takes_the_states_seed(files):
    stream = rs.resumable(load(files).shuffle(buffer_size=4))
    rows = iter(stream)
    head, state = ids(islice(rows, 4)), stream.state_dict()
    resumed = rs.resumable(load(files).shuffle(buffer_size=4))
    resumed.load_state_dict(state)
    assert ids(resumed) == (rest := ids(rows))
    assert sorted(head + rest) == list(range(13))


def test_an_error_does_not_turn_into_the_end_of_the_data(files):
    rows = iter(rs.resumable(load(files).map(lambda row: {"x": 1 / (row["id"] - 2)})))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(rows)


def test_the_stock_loader_gives_no_state_that_lacks_a_dropped_batch(files):
    dataset = load(files).map(lambda rows: {"x": [1 / (rows["id"][0] - 6)]}, batched=True, batch_size=1)
    loader = StatefulDataLoader(rs.resumable(dataset), batch_size=4)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    with pytest.raises(rs.ResumableError, match="dropped part of a batch"):
        loader.state_dict()


@pytest.mark.parametrize("count", [3, None])
def test_a_stock_loaders_state_loads_into_the_stream_with_allow(files, count):
    loader = StatefulDataLoader(rs.resumable(load(files[:2])), num_workers=2)
    seen, stream = flat(batch_ids(islice(loader, count))), rs.resumable(load(files))
    stream.load_state_dict(loader.state_dict(), allow={"files"})
    stop_workers(loader)
    assert sorted(seen + flat(batch_ids(StatefulDataLoader(stream, num_workers=2)))) == list(range(13))


def test_a_stream_pickles_and_explains_itself(files):
    stream = pickle.loads(pickle.dumps(rs.resumable(pipeline(files), lanes=2)))
    assert len(list(stream)) == 13
    assert stream.progress().share == 1
    for expected in ("2 lanes", "jsonl: 3 shards", "seeks to a byte offset", "window of 4 rows", "block of 3 rows"):
        assert expected in stream.explain()


def test_assert_resumes_fails_on_a_pipeline_that_does_not(files):
    calls = iter(range(10**6))
    with pytest.raises(AssertionError, match="Resumed after 0 rows"):
        assert_resumes(lambda: rs.resumable(load(files).map(lambda row: {"call": next(calls)})))


@pytest.mark.parametrize("value", ["1GB", -1, None, float("nan")])
@pytest.mark.parametrize(("kind", "name"), [(rs.Limits, "record_bytes"), (rs.Retry, "patience")])
def test_a_setting_that_is_no_amount_is_refused_at_once(kind, name, value):
    with pytest.raises(ValueError, match=rf"{name}=\) takes a number"):
        kind(**{name: value})
    assert getattr(kind(**{name: float("inf")}), name) == float("inf")


def test_a_copy_of_a_default_argument_is_no_change():
    def packed(**options):
        return rs.resumable([{"input_ids": [1, 2, 3]}] * 4).skip(0).pack(4, **options)

    stream, state = packed(overflow="".join(["sp", "lit"])), packed().state_dict()
    assert stream.state_dict() == state == pickle.loads(pickle.dumps(packed())).state_dict()
    stream.load_state_dict(state)
