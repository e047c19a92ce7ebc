"""`stream.documents`. The oracle is what a loader or a trainer gave in each step."""

import json
import random
from itertools import islice
from pathlib import Path

import datasets
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from tests.support.data import (
    COMPRESSED,
    FORMATS,
    compress,
    flat,
    ids,
    large_rows,
    load,
    make_rows,
    through_json,
    write_shards,
)
from tests.support.ranks import results_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Exact, but not immediate", "ignore:.*lanes")


def steps_of(stream, folder, count, size=4, saved=2):
    """The ids of each step, by its number. A checkpoint is saved after step `saved`."""
    steps = {}
    with rs.ResumableLoader(stream, size, collate_fn=ids) as loader:
        for step, batch in enumerate(islice(loader, count), 1):
            steps[step] = batch
            if step == saved:
                loader.save(folder, extra={"step": step, "global_batch": size})
    return steps


def ids_in(documents):
    return ids(document.row for document in documents)


def shards(folder, kind, sizes):
    if kind not in ("json", "json.gz"):
        return write_shards(folder, kind, sizes)
    paths = [folder / f"part-{number}.{kind}" for number in range(len(sizes))]
    for number, path in enumerate(paths):
        array = json.dumps(make_rows(sizes[number], sum(sizes[:number]))).encode()
        path.write_bytes(array if kind == "json" else compress(array, "gz"))
    return paths


@pytest.mark.parametrize("kind", [*FORMATS, *COMPRESSED, "json", "json.gz"])
def test_a_steps_documents_are_the_source_rows(tmp_path, kind):
    dataset = load(shards(tmp_path, kind, [20, 3, 14]))
    rows, shuffled = list(dataset), dataset.shuffle(seed=0, buffer_size=5).select_columns("text")
    steps = steps_of(rs.resumable(shuffled, lanes=3), tmp_path / "saved", 9)
    stream = rs.resumable(shuffled)
    for step in (3, 9):  # lanes have ended by the last
        documents = stream.documents(tmp_path / "saved", step=step)
        assert [each.row for each in documents] == [rows[each] for each in steps[step]]
    assert stream.fetch([each.origin for each in documents]) == [each.row for each in documents]
    assert [(each.source, each.used_in) for each in documents] == [(None, (place,)) for place in range(4)]


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "csv.gz", "tar.gz"])
def test_a_late_step_of_a_large_remote_file_costs_few_bytes(tmp_path, server, kind, caplog):
    """No origin leads into the middle of a gzip file, but the checkpoint's position does."""
    (path,) = write_shards(tmp_path, kind, [1000], rows=large_rows)
    dataset = load(server.urls([path]))
    if kind != "csv.gz":  # there the types of dropped columns come from the first 10,000 rows
        dataset = dataset.select_columns("id")
    with rs.ResumableLoader(dataset, 4) as loader:
        loader.skip(240)
        loader.save(tmp_path / "saved", extra={"step": 240, "global_batch": 4})
    stream = rs.resumable(dataset)
    server.settle(), server.reset()
    documents = stream.documents(tmp_path / "saved", step=242)
    sent = server.settle()
    assert [each.row["text"] for each in documents] == [row["text"] for row in large_rows(968)[-4:]]
    assert sent < Path(path).stat().st_size / 2 and not caplog.records


def drawing(starts):
    for start in starts:
        yield from ({"id": start + i, "draws": [random.random()]} for i in range(12))


def test_a_generators_rows_are_those_of_the_pass(tmp_path):
    def spoil(row):
        return {"drawn": row["draws"].pop()}

    source = datasets.IterableDataset.from_generator(drawing, gen_kwargs={"starts": [0, 100]})
    stream = rs.resumable(source.map(spoil).repeat(3), lanes=2)
    expected = [{"id": row["id"], "draws": [row["drawn"]]} for row in islice(stream, 28, 32)]
    assert [each.row for each in stream.documents(None, step=8, global_batch=4, seed=0)] == expected


def test_a_random_map_that_decides_the_documents_needs_the_seed():
    def noisy(row):
        return {"input_ids": [row["id"]] * random.randint(1, 9)}

    stream = rs.resumable([{"id": row} for row in range(1, 200)], lanes=1).map(noisy)
    assert [each.row["id"] for each in stream.documents(None, step=9, global_batch=2)] == [17, 18]
    packed = stream.pack(8)
    with pytest.raises(rs.ResumableError, match="Pass the run's seed="):
        packed.documents(None, step=9, global_batch=2)
    trained = {int(token) for row in islice(packed, 16, 18) for token in row["input_ids"]}
    assert {each.row["id"] for each in packed.documents(None, step=9, global_batch=2, seed=0)} == trained


@pytest.mark.parametrize(
    "build",
    [
        lambda ds: ds.shuffle(buffer_size=4).filter(lambda row: random.random() < 0.7),
        lambda ds: ds.filter(lambda row: row["id"] % 3).skip(4).map(dict, batched=True, batch_size=5),
        lambda ds: ds.map(lambda row, index: row, with_indices=True),
        lambda ds: datasets.interleave_datasets([ds.take(9), ds.skip(9)], [0.4, 0.6], 0, None, None, "all_exhausted"),
        lambda ds: datasets.concatenate_datasets([ds.take(9), ds.skip(9)]).shuffle(seed=0, buffer_size=3),
        lambda ds: make_rows(50),
    ],
    ids=["unseeded", "skip over a filter", "indices", "interleave", "concatenate", "map-style"],
)
def test_pipelines(tmp_path, build):
    files = write_shards(tmp_path, "jsonl", [40, 40])
    steps = steps_of(rs.resumable(build(load(files)), lanes=3), tmp_path / "saved", 6)
    stream = rs.resumable(build(load(files)))
    assert [ids_in(stream.documents(tmp_path / "saved", step=step)) for step in (3, 6)] == [steps[3], steps[6]]


def tokens(row):
    return {"input_ids": [row["id"]] * (3 + row["id"] % 5)}


def packed_mix(files, lanes=None, strategy="concatenate"):
    """Each token is its document's id. Two sources are map-style, so their origins alone are ambiguous."""
    sources = {"web": load(files).shuffle(seed=0, buffer_size=6), "code": make_rows(9, 200), "math": make_rows(9, 300)}
    streams = {name: rs.resumable(source).map(tokens) for name, source in sources.items()}
    mix = rs.mix(streams, {"web": 2, "code": 1, "math": 1}, by="tokens", lanes=lanes)
    return mix.pack(
        8, strategy=strategy, pad_token_id=0, labels=False, **({"window": 4} if strategy == "best_fit" else {})
    )


def assert_packed(documents, rows):
    """`rows` are the tokens of a step's rows, in any order."""
    names = {0: "web", 2: "code", 3: "math"}
    assert all([each.row] == make_rows(1, each.row["id"]) for each in documents)
    assert all(each.source == names[each.row["id"] // 100] for each in documents)
    found = [sorted({each.row["id"] for each in documents if place in each.used_in}) for place in range(len(rows))]
    assert sorted(found) == sorted(sorted(set(row) - {0}) for row in rows)


def test_a_packed_mix_on_two_ranks(tmp_path):
    files = write_shards(tmp_path, "jsonl", [30, 30], start=1)

    def run(rank):
        with rs.ResumableLoader(packed_mix(files, 3, "best_fit"), 2) as loader:
            batches = [batch["input_ids"].tolist() for batch in islice(loader, 4)]
            loader.save(tmp_path / "saved" / "data_loader", extra={"global_batch": 8})  # as Accelerate's hook does
            state = loader.state_dict()
            return batches + [batch["input_ids"].tolist() for batch in islice(loader, 14)], state

    batches, states = zip(*results_on_ranks(2, run))
    stream = packed_mix(files, strategy="best_fit")
    for step in (3, 4, 9):
        rows = flat(batch for own in batches for batch in own[2 * step - 2 : 2 * step])
        assert_packed(documents := stream.documents(tmp_path / "saved", step=step, saved_step=2), rows)
    assert stream.documents(through_json(states), step=9, saved_step=2, global_batch=8) == documents
    assert packed_mix(files, 3, "best_fit").documents(None, step=9, global_batch=8) == documents
    with pytest.raises(rs.StateMismatchError, match="each of the 2 ranks"):
        stream.documents(states[0], step=9, saved_step=2, global_batch=8)


def test_a_ramp():
    stream = rs.resumable(make_rows(40), lanes=2)
    steps = [ids_in(stream.documents(None, step=step, global_batch={0: 2, 5: 4, 14: 3})) for step in range(1, 8)]
    assert (list(map(len, steps)), flat(steps)) == ([2, 2, 2, 4, 4, 3, 3], list(range(20)))


def test_a_ramp_is_read_from_extra_and_numbers_that_do_not_fit_are_doubted(tmp_path):
    stream = rs.resumable(make_rows(40), lanes=2)
    with rs.ResumableLoader(stream, ramp := {0: 2, 5: 4, 14: 3}) as loader:
        loader.skip(4)
        loader.save(tmp_path / "ramp", extra={"step": 4, "global_batch": ramp})
        loader.save(tmp_path / "size", extra={"step": 4, "global_batch": loader.batch_size})
    assert ids_in(stream.documents(tmp_path / "ramp", step=6)) == [14, 15, 16]
    for name, arguments, message in [
        ("size", {}, "is at row 10, but 4 steps .* end at row 16"),
        ("ramp", {"saved_step": 0}, "end at row 0"),
        ("ramp", {"global_batch": {0: 1, 5: 2}}, "end at row 4"),
        ("size", {"global_batch": 2, "saved_step": 5}, "global batch is 4"),
    ]:
        with pytest.warns(rs.ResumableWarning, match=message):
            stream.documents(tmp_path / name, step=6, **arguments)


def test_a_ramp_is_over_in_later_epochs():
    stream = rs.resumable(make_rows(40), lanes=2)
    stream.set_epoch(1)
    assert ids_in(stream.documents(None, step=12, saved_step=10, global_batch={0: 2, 6: 3})) == [3, 4, 5]


def test_the_short_last_step_of_a_loader(tmp_path):
    stream = rs.resumable(make_rows(18), lanes=3).shuffle(0)
    steps = steps_of(stream, tmp_path, 9)
    assert ids_in(stream.documents(tmp_path, step=5, drop_last=False)) == steps[5] and len(steps[5]) == 2


def test_the_origin_column_of_the_run_is_not_needed(tmp_path):
    dataset = load(write_shards(tmp_path, "arrow", [20, 20])).shuffle(seed=0, buffer_size=5)
    with rs.ResumableLoader(rs.resumable(dataset, lanes=2, origin_column="origin"), 4) as loader:
        loader.save(tmp_path / "saved", extra={"step": 0, "global_batch": 4})
        origins = list(islice(loader, 3))[-1]["origin"]
    for stream in (rs.resumable(dataset), loader.dataset):
        assert [each.origin for each in stream.documents(tmp_path / "saved", step=3)] == origins


@pytest.mark.parametrize("change", [lambda data: data[:-40], bytes.upper], ids=["size", "content"])
def test_a_file_that_has_changed_since_the_checkpoint(tmp_path, change):
    (path,) = write_shards(tmp_path, "txt", [30])
    steps_of(rs.resumable(load(path)), tmp_path / "saved", 2)
    Path(path).write_bytes(change(Path(path).read_bytes()))
    with pytest.raises(rs.DataChangedError, match=r"part-000.txt.*or you get other documents"):
        rs.resumable(load(path)).documents(tmp_path / "saved", step=3)


def test_a_run_that_resumed_with_a_change(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [30, 30])).shuffle(seed=0, buffer_size=5)
    steps_of(rs.resumable(dataset, lanes=2), tmp_path / "saved", 2)
    stream = rs.resumable(dataset.filter(lambda row: row["id"] % 2), lanes=3)
    with pytest.raises(rs.StateMismatchError, match=r"filter.*only if the run itself resumed"):
        stream.documents(tmp_path / "saved", step=4)
    loader = rs.ResumableLoader(stream, 4, collate_fn=ids)
    loader.load(tmp_path / "saved", allow={"pipeline", "lanes"})
    expected = list(islice(loader, 2))[-1]
    state = loader.state_dict()
    assert ids_in(stream.documents(tmp_path / "saved", step=4, allow={"pipeline", "lanes"})) == expected
    assert loader.state_dict() == state
    assert ids_in(stream.documents(state, step=5, saved_step=4, global_batch=4)) == next(iter(loader))


def test_refusals(tmp_path):
    stream, folder = rs.resumable(make_rows(18)).shuffle(0), tmp_path / "saved"
    steps_of(stream, folder, 2)
    stock = StatefulDataLoader(stream, batch_size=2)
    next(iter(stock))
    for checkpoint, arguments, message in [
        (folder, {"step": 2}, "Pass an earlier checkpoint"),
        (folder, {"step": 5}, "only 2 rows left for step 5.*Pass drop_last=False"),
        (folder, {"step": 5, "drop_last": True}, "The epoch ends before step 5"),
        (folder, {"step": 6, "drop_last": False}, "The epoch ends before step 6"),
        (folder, {"step": 3, "global_batch": 0}, "at least 1"),
        (folder, {"step": 3, "seed": 0}, "has its own"),
        (tmp_path, {"step": 3}, "is missing"),
        (stream.state_dict(), {"step": 3, "global_batch": 4}, "Pass saved_step="),
        (stream.state_dict(), {"step": 3, "saved_step": 0}, "Pass global_batch="),
        (stock.state_dict(), {"step": 3, "saved_step": 1, "global_batch": 2}, "not that of one rs.ResumableLoader"),
        (None, {"step": 1, "global_batch": 4}, "the run's lanes="),
    ]:
        with pytest.raises((rs.ResumableError, ValueError), match=message):
            stream.documents(checkpoint, **arguments)
    with pytest.raises(rs.ResumableError, match="has no seed"):
        rs.resumable(make_rows(18), lanes=1).shuffle().documents(None, step=1, global_batch=4)


@pytest.fixture
def training():
    pytest.importorskip("transformers")
    from tests.support import training

    return training


def test_trainer_with_a_packed_mix_and_skipped_steps(tmp_path, training):
    files = write_shards(tmp_path, "jsonl", [30, 30], start=1)
    settings = {"ranks": 2, "gradient_accumulation_steps": 2, "max_steps": 6, "options": {"skip_steps": [2, 5, 6]}}
    steps, _ = training.finished(training.train(tmp_path / "out", lambda: packed_mix(files), **settings))
    for saved, step in [(2, 3), (2, 4), (2, 6), (4, 5)]:
        documents = packed_mix(files).documents(tmp_path / "out" / f"checkpoint-{saved}", step=step)
        assert_packed(documents, flat(call["ids"] for call in steps[step]))


def table_for(training):
    rows = [{**row, **training.tokenize(row)} for row in make_rows(15)]
    return datasets.Dataset.from_list(rows)


@pytest.mark.parametrize(
    ("ranks", "drop_last", "is_sized"),
    [
        (1, False, True),
        pytest.param(1, True, True, marks=pytest.mark.heavy),
        pytest.param(2, False, True, marks=pytest.mark.heavy),
        pytest.param(1, False, False, marks=pytest.mark.heavy),
        pytest.param(2, False, False, marks=pytest.mark.heavy),
    ],
)
def test_trainer_across_epochs(tmp_path, training, ranks, drop_last, is_sized):
    """Trainer shuffles the table and removes its text. Each epoch ends in a short step."""
    if not is_sized:
        pytest.importorskip("transformers", minversion="5.27.1")
    table, files = table_for(training), write_shards(tmp_path, "jsonl", [8, 7])
    make = (lambda: table) if is_sized else lambda: load(files).shuffle(buffer_size=4).map(training.tokenize)
    settings = {"ranks": ranks, "gradient_accumulation_steps": 2, "dataloader_drop_last": drop_last, "max_steps": 10}
    steps, _ = training.finished(training.train(tmp_path / "out", make, **settings))
    stream, expected = rs.resumable(make()), training.rows_by_step(steps)
    for saved in (2, 4):
        for step in range(saved + 1, 11):
            documents = stream.documents(tmp_path / "out" / f"checkpoint-{saved}", step=step, drop_last=drop_last)
            assert sorted(ids_in(documents)) == expected[step]
            assert all(each.row["text"] == table[each.row["id"]]["text"] for each in documents)
    first = rs.resumable(make(), lanes=ranks)
    first = (first.shuffle(42) if is_sized else first).documents(None, step=1, global_batch=4 * ranks, seed=42)
    assert sorted(ids_in(first)) == expected[1]
    if ranks == 1:
        with pytest.raises(rs.ResumableError, match="as drop_last="):
            stream.documents(tmp_path / "out" / "checkpoint-2", step=4)
    with pytest.raises(rs.StateMismatchError):
        rs.resumable(table.select(range(14))).documents(tmp_path / "out" / "checkpoint-2", step=3)


@pytest.mark.heavy
def test_steps_are_not_counted_past_an_epoch_whose_last_batches_may_join_the_next(tmp_path, training):
    make = training.shuffled(write_shards(tmp_path, "jsonl", [8, 6]))
    steps, _ = training.finished(training.train(tmp_path / "out", make, gradient_accumulation_steps=2, max_steps=3))
    stream, folder = rs.resumable(make()), tmp_path / "out" / "checkpoint-2"
    saved = json.loads((folder / "data_state.json").read_text())
    saved["extra"]["takes_short_steps"] = False
    (folder / "data_state.json").write_text(json.dumps(saved))
    assert sorted(ids_in(stream.documents(folder, step=3))) == training.rows_by_step(steps)[3]
    for step in (4, 5):
        with pytest.raises(rs.ResumableError, match="cannot be counted"):
            stream.documents(folder, step=step)


@pytest.mark.heavy
def test_trainer_after_sigterm(tmp_path, training):
    make = training.shuffled(write_shards(tmp_path, "jsonl", [40, 40]))
    settings = {"ranks": 2, "gradient_accumulation_steps": 2, "save_steps": 100, "enable_jit_checkpoint": True}
    expected = training.rows_by_step(training.finished(training.train(tmp_path / "whole", make, **settings))[0])
    training.train(tmp_path / "out", make, stop=(training.TERM, "inside", 4), **settings)
    (folder,) = [path.parent for path in (tmp_path / "out").glob("*/data_state.rank-00001-of-00002.json")]
    saved = json.loads((folder / "trainer_state.json").read_text())["global_step"]
    for step in (saved + 1, 8):
        assert sorted(ids_in(rs.resumable(make()).documents(folder, step=step))) == expected[step]
