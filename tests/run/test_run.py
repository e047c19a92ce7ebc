"""Ordinary but careless use of the state: peeks, epochs, interrupts and ranks that differ."""

import sys
import threading
import time
from contextlib import suppress
from itertools import islice

import datasets
import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from tests.support.data import batch_ids, flat, ids, load, make_rows, text_rows, write_shards
from tests.support.marks import quick_first
from tests.support.ranks import on_ranks, results_on_ranks


@pytest.fixture
def dataset(tmp_path):
    return load(write_shards(tmp_path / "data", "jsonl", [20, 20]))


def state_after(dataset, count, lanes=1):
    stream = rs.resumable(dataset, lanes=lanes)
    list(islice(stream, count))
    return stream.state_dict()


@pytest.mark.parametrize(
    "loop",
    [
        lambda stream: stream,
        lambda stream: DataLoader(stream, batch_size=None, num_workers=1),
        lambda stream: rs.ResumableLoader(stream, collate_fn=lambda rows: rows[0]),
    ],
)
def test_a_peek_does_not_use_up_a_load(dataset, loop):
    stream = rs.resumable(dataset)
    stream.load_state_dict(state_after(dataset, 10))
    assert next(iter(stream))["id"] == next(iter(loop(stream)))["id"] == 10
    assert ids(loop(stream)) == list(range(10, 40))
    assert ids(loop(stream)) == list(range(40))


@pytest.mark.parametrize("keeps_the_iterator", [False, True])
def test_a_peek_inside_torchdatas_loop_leaves_its_states_alone(dataset, keeps_the_iterator):
    loader, kept = StatefulDataLoader(stream := rs.resumable(dataset), 4), []
    for step, _ in enumerate(loader, 1):
        next(rows := iter(stream))
        kept.append(rows if keeps_the_iterator else None)
        del rows
        resumed = StatefulDataLoader(rs.resumable(dataset), 4)
        resumed.load_state_dict(loader.state_dict())
        assert flat(batch_ids(resumed)) == list(range(4 * step, 40))


def test_a_peek_inside_a_plain_loop_leaves_the_state_alone(dataset):
    stream = rs.resumable(dataset)
    for count, _ in enumerate(stream, 1):
        next(iter(stream))
        assert stream.state_dict()["rows"] == count


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("stop", [10, 38])  # from 38, the workers' read-ahead reaches the end
def test_a_pass_after_a_peek_at_torchdatas_workers_is_refused(dataset, stop, persistent):
    def make():
        return StatefulDataLoader(rs.resumable(dataset), num_workers=1, persistent_workers=persistent)

    first, second = make(), make()
    list(islice(first, stop))
    state = first.state_dict()
    second.load_state_dict(state)
    assert next(iter(second))["id"] == stop
    time.sleep(0.3)  # for the read-ahead; without it the pass is refused as unfinished
    second.dataset.set_epoch(0)
    with pytest.raises(rs.ResumableError, match="would start the epoch again"):
        list(second)
    second.load_state_dict(state)
    assert flat(batch_ids(second)) == list(range(stop, 40))
    second.dataset.set_epoch(1)
    assert flat(batch_ids(second)) == list(range(40))
    first._iterator._shutdown_workers()


@pytest.mark.parametrize("persistent", quick_first(1, [False, True]))
def test_a_pass_after_a_peek_that_took_torchs_workers_to_the_end_is_refused(dataset, persistent):
    stream = rs.resumable(dataset)
    stream.load_state_dict(state_after(dataset, 39))
    loader = DataLoader(stream, batch_size=None, num_workers=1, persistent_workers=persistent)
    peek = iter(loader)
    assert next(peek)["id"] == 39
    while stream.run.loaded:  # until the read-ahead has reached the end
        time.sleep(0.01)
    with pytest.raises(rs.ResumableError, match="would start the epoch again"):
        list(loader)
    stream.set_epoch(1)
    assert ids(loader) == list(range(40))


@pytest.mark.parametrize("used", [0, 3])
def test_an_iterator_made_before_a_load_follows_it(dataset, used):
    stream = rs.resumable(dataset)
    rows = iter(stream)
    list(islice(rows, used))
    stream.load_state_dict(state_after(dataset, 10))
    assert ids(islice(rows, 3)) == [10, 11, 12] and stream.state_dict()["rows"] == 13


def test_persistent_workers_refuse_a_load_that_they_cannot_see(dataset):
    loader = DataLoader(stream := rs.resumable(dataset), num_workers=1, persistent_workers=True)
    list(loader)
    stream.load_state_dict(state_after(dataset, 10))
    with pytest.raises(rs.ResumableError, match="persistent workers"):
        list(loader)


def test_the_stream_gives_the_state_of_the_loader_that_reads_it(dataset):
    loader = rs.ResumableLoader(stream := rs.resumable(dataset), 4)
    list(islice(loader, 3))
    assert stream.state_dict() == loader.state_dict() and stream.progress().rows == 12


def test_trainer_goes_on_from_a_state_loaded_into_its_dataset(dataset, tmp_path):
    pytest.importorskip("transformers")
    from tests.support.training import finished, rows_by_step, tokenize, train

    def make():
        stream = rs.resumable(dataset.map(tokenize))
        stream.load_state_dict(state_after(dataset.map(tokenize), 10))
        return stream

    steps, _ = finished(train(tmp_path / "run", make, max_steps=2))
    assert rows_by_step(steps) == {1: [10, 11], 2: [12, 13]}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_set_epoch_on_the_wrapped_dataset_counts(dataset, options):
    dataset = dataset.shuffle(seed=0, buffer_size=9)

    def epochs(of_dataset):
        stream = rs.resumable(dataset, lanes=2).map(dict)
        loader, found = DataLoader(stream, **options), []
        for epoch in range(3):
            (dataset if of_dataset else stream).set_epoch(epoch)
            found.append(tuple(flat(batch_ids(loader))))
        return found

    expected = epochs(of_dataset=False)
    assert epochs(of_dataset=True) == expected and len(set(expected)) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_going_back_to_an_earlier_epoch(dataset, workers):
    loader = StatefulDataLoader(rs.resumable(dataset.shuffle(seed=0, buffer_size=9)), 4, num_workers=workers)
    batches = iter(loader)
    list(islice(batches, 3))
    state, rest = loader.state_dict(), batch_ids(batches)
    loader.dataset.set_epoch(2)
    list(loader)
    loader.load_state_dict(state)
    assert batch_ids(loader) == rest and loader.dataset.epoch == 0


def calls_into_the_package(action):
    """A trace function that runs `action` at each call there. Python runs signal handlers at such places."""

    def trace(frame, event, argument):
        if "resumable_streams" in frame.f_code.co_filename:
            action()

    return trace


READERS = {
    "stream": lambda: rs.resumable(make_rows(12), lanes=2).map(dict, batched=True, batch_size=3),
    "loader": lambda: rs.ResumableLoader(rs.resumable(make_rows(12), lanes=2), collate_fn=lambda rows: rows[0]),
}


@pytest.mark.parametrize("name", READERS)
def test_a_state_taken_in_a_signal_handler_is_exact(name):
    expected, reader, seen, states = list(READERS[name]()), READERS[name](), [], {}
    rows = iter(reader)

    def handler():
        state = reader.state_dict()
        states[len(seen), state["checksum"]] = state

    sys.settrace(calls_into_the_package(handler))
    try:
        for row in islice(rows, 12):
            seen.append(row)
    finally:
        sys.settrace(None)
    assert seen == expected and len(states) >= 6
    for (count, _), state in states.items():
        resumed = READERS[name]()
        resumed.load_state_dict(state)
        assert list(resumed) == expected[count:]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", READERS)
def test_a_state_taken_after_ctrl_c_is_exact_and_the_loop_can_go_on(name):
    expected, interrupts = list(READERS[name]()), 0
    for moment in range(1, 700, 3):
        reader, seen, calls = READERS[name](), [], iter(range(moment))

        def interrupt(calls=calls):
            if next(calls, None) is None:
                raise KeyboardInterrupt

        rows = iter(reader)
        sys.settrace(calls_into_the_package(interrupt))
        with suppress(KeyboardInterrupt):
            for row in islice(rows, 12):
                seen.append(row)
        sys.settrace(None)
        interrupts += len(seen) < 12
        resumed = READERS[name]()
        resumed.load_state_dict(reader.state_dict())
        assert seen + list(resumed) == expected == seen + list(rows), moment
    assert interrupts > 50


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("differs", ["shard", "seed"])
def test_ranks_whose_pipelines_differ_are_refused_under_torchdatas_loader(tmp_path, differs, workers):
    files = write_shards(tmp_path, "jsonl", [10] * 4)

    def run(rank):
        stream = rs.resumable(load(files).shard(2, rank) if differs == "shard" else load(files).shuffle(seed=rank))
        dist.barrier()
        list(StatefulDataLoader(stream, num_workers=workers))

    for result in on_ranks(2, run):
        assert isinstance(result, rs.ResumableError) and "have different pipelines" in str(result)


def test_streams_that_only_one_rank_has_or_reads_alone_are_not_refused(tmp_path):
    files = write_shards(tmp_path, "jsonl", [10] * 4)

    def run(rank):
        if rank == 0:
            next(iter(rs.resumable(load(files[:1]))))
        own = rs.resumable(load(files).shard(2, rank), rank=0, world_size=1)
        shared = rs.resumable(load(files).shuffle())
        dist.barrier()
        return ids(own), ids(shared)

    own, shared = zip(*results_on_ranks(2, run))
    assert sorted(flat(own)) == sorted(flat(shared)) == list(range(40))


def test_closing_an_iterator_closes_a_generator_below_it():
    closed = threading.Event()

    def rows():
        try:
            yield from make_rows(1000)
        finally:
            closed.set()

    with pytest.warns(rs.ResumableWarning, match="REPLAYS"):
        stream = rs.resumable(datasets.IterableDataset.from_generator(lambda: rows()).map(dict)).shuffle(0, None, 5)
        iterator = iter(stream)
    next(iterator), closed.clear()
    iterator.close()
    assert closed.is_set() and list(iterator) == [] and stream.state_dict()["rows"] == 1


def test_closing_an_iterator_ends_its_retries(server):
    urls = server.urls(write_shards(server.root, "jsonl", [3000], rows=text_rows))
    rows = iter(rs.resumable(load(urls), retry=rs.Retry(first_delay=0.01, max_delay=0.01)))
    list(islice(rows, 200))
    server.settle()
    server.forced_status = 503
    list(islice(rows, 200))  # these are at hand, and start more reading ahead
    rows.close()
    server.settle(), server.settle(), server.reset(), server.settle()
    assert server.requests == []


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_torchdatas_state_from_after_the_loop_gives_a_whole_new_pass(dataset, options):
    first, second = (StatefulDataLoader(rs.resumable(dataset), 4, **options) for _ in range(2))
    expected = batch_ids(first)
    second.load_state_dict(first.state_dict())
    assert batch_ids(second) == expected == batch_ids(second)


def test_an_epoch_that_torchdata_would_drop_after_a_short_last_batch_is_refused(dataset):
    first, second = (StatefulDataLoader(rs.resumable(dataset), 7) for _ in range(2))
    state = [first.state_dict() for _ in first][-1]
    second.load_state_dict(state)
    second.dataset.set_epoch(1)
    with pytest.raises(rs.ResumableError, match="Start the loop over epochs at 0"):
        list(second)
    lengths, third = [], StatefulDataLoader(rs.resumable(dataset), 7)
    third.load_state_dict(state)
    for epoch in range(2):
        third.dataset.set_epoch(epoch)
        lengths.append(len(flat(batch_ids(third))))
    assert lengths == [0, 40]
