import json

import datasets
import pytest

import resumable_streams as rs
from resumable_streams.storage.settings import HEAD
from tests.support.data import flat, load, make_rows, text_rows, write_shards
from tests.support.marks import quick_first

pytest.importorskip("transformers")
from tests.support.training import KILL, TERM, finished, rows_by_step, shuffled, tokenize, train


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [30, 7, 25])


def after(steps, step):
    return {number: calls for number, calls in steps.items() if number > step}


@pytest.mark.parametrize(("ranks", "workers"), quick_first(1, [(2, 2), (1, 0), (1, 2), (2, 0)]))
def test_bit_for_bit_over_two_kills_and_into_a_second_epoch(files, tmp_path, ranks, workers):
    arguments = {"ranks": ranks, "dataloader_num_workers": workers, "gradient_accumulation_steps": 3}
    arguments |= {"max_steps": 18 // ranks + 1, "eval_strategy": "steps", "eval_steps": 2}
    expected, whole = finished(train(tmp_path / "unbroken", shuffled(files), **arguments))
    second_kill = 15 // ranks  # the first epoch has 11 steps on one rank, and 5 on two
    first, results = train(tmp_path / "run", shuffled(files), stop=(KILL, "inside", 4), **arguments)
    assert results == [None] * ranks and first[3] == expected[3]
    second, _ = train(tmp_path / "run", shuffled(files), resume=True, stop=(KILL, "after", second_kill), **arguments)
    assert second == {step: expected[step] for step in range(3, second_kill + 1)}
    third, resumed = finished(train(tmp_path / "run", shuffled(files), resume=True, **arguments))
    assert third == after(expected, second_kill - 1) and resumed["weights"] == whole["weights"]
    losses = [[(log["loss"], log["data_rows"]) for log in run["logs"] if "loss" in log] for run in (whole, resumed)]
    assert losses[0] == losses[1] and losses[0][0][1] == 6 * ranks
    assert 1 < [log["epoch"] for log in resumed["logs"] if "data_share" in log][-1] <= 2


@pytest.mark.parametrize(
    ("ranks", "moment", "saved"), quick_first(1, [(1, "inside", 2), (1, "after", 3), (2, "inside", 2)])
)
def test_a_sigterm_checkpoint_resumes_on_the_right_row(files, tmp_path, ranks, moment, saved):
    arguments = {
        "ranks": ranks,
        "dataloader_num_workers": 1,
        "gradient_accumulation_steps": 2,
        "save_strategy": "no",
        "max_steps": 6,
    }
    expected, _ = finished(train(tmp_path / "unbroken", shuffled(files), **arguments))
    finished(train(tmp_path / "run", shuffled(files), stop=(TERM, moment, 3), enable_jit_checkpoint=True, **arguments))
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == [f"checkpoint-{saved}"]
    steps, _ = finished(train(tmp_path / "run", shuffled(files), resume=True, **arguments))
    assert rows_by_step(steps) == rows_by_step(after(expected, saved))


def test_other_gpu_counts_and_batch_shapes_keep_each_steps_rows(tmp_path):
    dataset = shuffled(write_shards(tmp_path / "data", "jsonl", [90, 7, 60]))
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6}
    expected, _ = finished(train(tmp_path / "first", dataset, ranks=2, **arguments))
    resume = str(tmp_path / "first" / "checkpoint-4")
    for ranks, size in ((1, 1), (3, 1), (3, 4)):
        steps, _ = finished(
            train(
                tmp_path / "next",
                dataset,
                ranks=ranks,
                resume=resume,
                **arguments | {"per_device_train_batch_size": size},
            )
        )
        assert rows_by_step(steps) == rows_by_step(after(expected, 4)) and len(steps[5]) == 12 // size
    steps, (error,) = train(tmp_path / "next", dataset, resume=resume, per_device_train_batch_size=5)
    assert not steps and isinstance(error, rs.StateMismatchError) and "4 x 3, 6 x 2" in str(error)
    options = {"change_global_batch": True}
    steps, _ = finished(
        train(tmp_path / "next", dataset, resume=resume, per_device_train_batch_size=6, options=options)
    )
    assert sorted(rows_by_step(steps)[5] + rows_by_step(steps)[6]) == rows_by_step(expected)[5]


@pytest.mark.parametrize("saved", [2, 4, 6])
def test_map_style_data_by_epochs(tmp_path, saved):
    def dataset():
        return datasets.Dataset.from_list([{**row, **tokenize(row)} for row in make_rows(15)])

    arguments = {"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 2, "data_seed": 3}
    expected, whole = finished(train(tmp_path / "first", dataset, **arguments))
    rows = rows_by_step(expected)
    assert (
        sorted(flat(rows[step] for step in (1, 2, 3, 4))) == list(range(15)) and rows[1] != rows[5] and len(rows) == 8
    )
    steps, resumed = finished(
        train(tmp_path / "next", dataset, resume=str(tmp_path / "first" / f"checkpoint-{saved}"), **arguments)
    )
    assert steps == after(expected, saved) and resumed["weights"] == whole["weights"]
    assert resumed["logs"][-1]["epoch"] == 2


def test_a_checkpoint_on_an_epochs_last_batch_and_a_wrapped_stream(tmp_path):
    files = write_shards(tmp_path / "data", "jsonl", [8])

    def stream():
        return rs.resumable(load(files), origin_column="origin").shuffle(seed=0).map(tokenize)

    expected, _ = finished(train(tmp_path / "first", stream))
    steps, _ = finished(train(tmp_path / "next", stream, resume=str(tmp_path / "first" / "checkpoint-4")))
    assert steps == after(expected, 4)


def test_incomplete_checkpoints_are_passed_over(files, tmp_path):
    expected, _ = finished(train(tmp_path, shuffled(files)))
    (tmp_path / "checkpoint-8" / "trainer_state.json").write_text('{"global_')
    (tmp_path / "checkpoint-6" / "rng_state.pth").write_bytes(b"PK")
    (tmp_path / "checkpoint-4" / "checkpoint-is-incomplete.txt").touch()
    _, (error,) = train(tmp_path, shuffled(files), resume=str(tmp_path / "checkpoint-8"))
    assert "checkpoint-8 is incomplete" in str(error)
    steps, result = finished(train(tmp_path, shuffled(files), resume=True))
    assert steps == after(expected, 2) and sum("Passing over" in each for each in result["warnings"]) == 3
    steps, _ = finished(train(tmp_path, shuffled(files), resume=str(tmp_path / "checkpoint-4")))
    assert steps == after(expected, 4)


@pytest.mark.parametrize("random", [False, True])
def test_a_checkpoint_of_stock_trainer(files, tmp_path, random):
    dataset = shuffled(files) if random else lambda: load(files).map(tokenize)
    expected = rows_by_step(finished(train(tmp_path / "stock", dataset, stock=True))[0])
    resume = str(tmp_path / "stock" / "checkpoint-4")
    steps, (error,) = train(tmp_path / "run", dataset, resume=resume)
    assert not steps and "has no data state" in str(error) and "on_missing_state" in str(error)
    steps, result = finished(train(tmp_path / "run", dataset, resume=resume, options={"on_missing_state": "replay"}))
    assert rows_by_step(steps) == after(expected, 4) and any("eplay" in each for each in result["warnings"])
    assert (tmp_path / "run" / "checkpoint-6" / "data_state.json").exists() != random
    if not random:
        steps, result = finished(
            train(tmp_path / "run", dataset, resume=resume, options={"on_missing_state": "restart"})
        )
        assert rows_by_step(steps)[5] == expected[1] and any("starts again" in each for each in result["warnings"])


def test_skipped_steps_survive_restarts(files, tmp_path):
    rows = rows_by_step(finished(train(tmp_path / "plain", shuffled(files), max_steps=12))[0])
    expected = dict(enumerate((rows[step] for step in (1, 2, 5, 6, 7, 9, 10, 11)), 1))
    steps, _ = finished(train(tmp_path / "run", shuffled(files), options={"skip_steps": [3, 4, 8]}))
    assert rows_by_step(steps) == expected
    for saved in (2, 4):
        steps, _ = finished(
            train(tmp_path / "next", shuffled(files), resume=str(tmp_path / "run" / f"checkpoint-{saved}"))
        )
        assert rows_by_step(steps) == after(expected, saved)


def test_rows_tokenized_before_the_first_resumed_step_do_not_grow(tmp_path):
    files, counter = write_shards(tmp_path / "data", "jsonl", [2000]), tmp_path / "tokenized"

    def counting(row):
        with open(counter, "a") as file:
            file.write(".")
        return tokenize(row)

    def dataset():
        return load(files).shuffle(seed=0, buffer_size=50).map(counting)

    arguments = {"per_device_train_batch_size": 32, "save_steps": 5}
    finished(train(tmp_path / "first", dataset, max_steps=50, **arguments))
    counts = []
    for saved in (5, 50):
        counter.unlink()
        resume = str(tmp_path / "first" / f"checkpoint-{saved}")
        finished(train(tmp_path / "next", dataset, resume=resume, max_steps=saved + 1, **arguments))
        counts.append(counter.stat().st_size)
    assert counts == [8 + 16 + 32] * 2  # 4 rows twice, and the last block, are checked


def test_two_ranks_with_default_arguments_each_read_their_share(server):
    paths = write_shards(server.root / "data", "jsonl", [100, 100], rows=text_rows)
    dataset = load(server.urls(paths)).map(tokenize)
    server.reset()
    steps, _ = finished(
        train(server.root / "run", lambda: dataset, ranks=2, per_device_train_batch_size=8, max_steps=12)
    )
    assert len(set(flat(rows_by_step(steps).values()))) == 12 * 16
    assert server.settle() < 1.05 * sum(path.stat().st_size for path in (server.root / "data").iterdir()) + 4 * HEAD


def test_a_changed_pipeline_on_more_ranks_and_lanes_trains_on_each_row_once(tmp_path):
    files = write_shards(tmp_path / "data", "jsonl", [30, 10, 20])
    first, _ = finished(train(tmp_path / "run", shuffled(files[:2]), max_steps=4, per_device_train_batch_size=4))

    def changed():
        return load(files).filter(lambda row: row["id"] >= 0).shuffle(seed=5, buffer_size=4).map(tokenize)

    _, (error,) = train(tmp_path / "run", changed, resume=True, per_device_train_batch_size=4)
    assert isinstance(error, rs.StateMismatchError) and 'allow={"pipeline", "files"}' in str(error)
    options = {"allow": {"pipeline", "files", "lanes"}}
    second, _ = finished(train(tmp_path / "run", changed, ranks=2, resume=True, max_steps=15, options=options))
    assert sorted(flat(rows_by_step(first | second).values())) == list(range(60))
    assert json.loads((tmp_path / "run/checkpoint-14/data_state.json").read_text())["state"]["lane_count"] == 2


def test_each_rank_writes_its_windows_on_sigterm_and_another_layout_reads_them(tmp_path):
    paths = write_shards(tmp_path / "data", "jsonl.gz", [150, 150], rows=text_rows)

    def dataset():
        pytest.MonkeyPatch().setattr("resumable_streams.storage.chunks.CHUNK", 4096)
        pytest.MonkeyPatch().setattr("resumable_streams.storage.compression.gzip.CHECKPOINT_EVERY", 12_000)
        return load(paths).map(tokenize)

    arguments = {"per_device_train_batch_size": 40, "max_steps": 5, "gradient_accumulation_steps": 1}
    stop = {"stop": (TERM, "after", 3), "enable_jit_checkpoint": True, "save_strategy": "no"}
    finished(train(tmp_path, dataset, ranks=2, **arguments | stop))
    assert len(list(tmp_path.glob("checkpoint-3/data_windows/*.bin"))) == 2
    assert max(path.stat().st_size for path in tmp_path.glob("checkpoint-3/data_state*")) < 5000
    steps, result = finished(train(tmp_path, dataset, resume=True, **arguments | {"max_steps": 4}))
    assert rows_by_step(steps) == {4: [*range(120, 150), *range(270, 300)]}
    assert not [text for text in result["warnings"] if "data_windows" in text]
