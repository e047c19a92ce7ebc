import itertools
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from tests.support.data import flat, load, write_shards
from tests.support.jobs import from_step, job, whole

pytestmark = pytest.mark.heavy
ROWS = 48


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [24, 7, 17])


def shuffled(files, seed=0, **options):
    return rs.resumable(load(files).shuffle(seed=seed, buffer_size=10), **options)


def lightning_parts(folder, record, ranks=1, manual=False, schedule=None, **arguments):
    """A model that records its rows, and a trainer that saves after each batch, validation and epoch."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.automatic_optimization = torch.nn.Linear(1, 1), not manual
            self.waiting = 0

        def training_step(self, batch):
            record(self.global_step + 1, batch["id"].tolist())
            loss = self.layer(batch["id"].float()[:, None]).mean()
            if manual:
                self.manual_backward(loss)
                self.waiting += 1
                if self.waiting == 2 or (self.trainer.is_last_batch and manual != "across epochs"):
                    self.optimizers().step()
                    self.waiting = 0
            return loss

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                record(-self.global_step - 1, batch["id"].tolist())
                record.batches -= 1

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    class Saver(lightning.pytorch.callbacks.Checkpoint):
        def on_train_batch_end(self, trainer, *rest):
            trainer.save_checkpoint(folder / f"batch-{record.batches}.ckpt")

        def on_validation_end(self, trainer, *rest):
            if trainer.state.fn == "fit" and not trainer.sanity_checking:
                trainer.save_checkpoint(folder / f"validation-{record.batches}.ckpt")

        def on_train_epoch_end(self, trainer, *rest):
            trainer.save_checkpoint(folder / f"epoch-{trainer.current_epoch}.ckpt")

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [Saver(), *([lightning.pytorch.callbacks.GradientAccumulationScheduler(schedule)] if schedule else [])]
    return Model(), lightning.Trainer(accelerator="cpu", devices=ranks, callbacks=callbacks, **quiet, **arguments)


def fit(folder, data, ranks=1, resume=None, kill_at=None, val=None, **arguments):
    def run(record):
        model, trainer = lightning_parts(folder, record, ranks, **arguments)
        trainer.fit(model, data(), val and val(), ckpt_path=resume)
        trainer.save_checkpoint(folder / "end.ckpt")

    return job(folder, ranks, run, kill_at)


def data_module(*arguments, **options):
    from resumable_streams.lightning import ResumableDataModule

    return ResumableDataModule(*arguments, **options)


class Subclass(rs.ResumableLoader):
    def __iter__(self):
        yield from super().__iter__()


class Wrapper:
    def __init__(self, *arguments, **options):
        self.loader = rs.ResumableLoader(*arguments, **options)

    def __iter__(self):
        yield from self.loader


class WrapperWithState(Wrapper):
    def state_dict(self):
        return {"loader": self.loader.state_dict(), "own": 7}

    def load_state_dict(self, state):
        assert state["own"] == 7
        self.loader.load_state_dict(state["loader"])


@pytest.mark.parametrize("make", [rs.ResumableLoader, data_module, Subclass, Wrapper, WrapperWithState])
def test_killed_on_two_ranks_and_resumed_on_one_or_three(files, tmp_path, make):
    def run(name, ranks, workers=0, **more):
        data = lambda: make(shuffled(files), 2, num_workers=workers)  # noqa: E731
        return fit(tmp_path / name, data, ranks, max_steps=10, accumulate_grad_batches=3, **more)

    expected = whole(run("unbroken", 2, workers=1))
    assert sorted(flat(expected[step] for step in range(5, 9))) == list(range(ROWS)) and expected[5] != expected[1]
    assert run("first", 2, workers=1, kill_at=9)[1] is None
    for ranks, saved in ((1, 6), (3, 6), (3, 8)):  # the last is in the middle of step 3
        assert whole(run("later", ranks, resume=tmp_path / "first" / f"batch-{saved}.ckpt")) == from_step(expected, 3)


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_steps": 8},
        {"max_epochs": 3},
        {"max_epochs": 3, "accumulate_grad_batches": 3},
        {"max_epochs": 4, "limit_train_batches": 3},
        {"max_steps": 7, "limit_train_batches": 3, "accumulate_grad_batches": 2},
        {"max_steps": 6, "accumulate_grad_batches": 3},
        {"max_steps": 8, "reload_dataloaders_every_n_epochs": 1},
        {"max_epochs": 3, "accumulate_grad_batches": 3, "val_check_interval": 1.0},
        {"max_steps": 6, "accumulate_grad_batches": 2, "val_check_interval": 2},
        {"max_steps": 5, "manual": True},
        {"max_epochs": 3, "limit_train_batches": 5},
        {"max_epochs": 3, "schedule": {0: 2, 1: 3}},
        {"max_epochs": 3, "accumulate_grad_batches": 3, "val_check_interval": 1.0, "wrap": True},
        {"max_steps": 7, "limit_train_batches": 3, "accumulate_grad_batches": 2, "wrap": True},
    ],
    ids=str,
)
def test_a_resume_from_every_checkpoint(files, tmp_path, arguments):
    arguments = dict(arguments)
    make = Wrapper if arguments.pop("wrap", False) else rs.ResumableLoader

    def run(record):
        def rows_of(name, resume=None):
            found = []

            def note(step, ids):
                note.batches += 1
                found.append((step, ids))

            note.batches = 0
            model, trainer = lightning_parts(tmp_path / name, note, **arguments)
            held_out = make(shuffled(files), ROWS) if "val_check_interval" in arguments else None
            trainer.fit(model, make(shuffled(files), 10), held_out, ckpt_path=resume)
            return [entry for entry in found if entry[0] > 0]

        expected = rows_of("unbroken")
        assert sorted(flat(ids for _, ids in expected[:5])) == list(range(ROWS))
        wrong = []
        for path in sorted((tmp_path / "unbroken").iterdir()):
            step = torch.load(path, weights_only=True)["global_step"]
            if (found := rows_of("resumed", path)) != [entry for entry in expected if entry[0] > step]:
                wrong.append((path.name, [entry[0] for entry in found]))
        return wrong

    result = job(tmp_path, 1, run)[1]
    assert result == ([], []), getattr(result, "trace", result)


def test_gradients_that_cross_the_end_of_an_epoch_are_reported(files, tmp_path, caplog):
    def record(step, ids):
        record.batches += 1

    record.batches = 0
    model, trainer = lightning_parts(tmp_path, record, max_steps=4, manual="across epochs")
    trainer.fit(model, rs.ResumableLoader(shuffled(files), 10))
    assert caplog.text.count("lacks the gradients of the epoch's last 8 rows") == 2  # a batch's, and the epoch's


def test_a_checkpoint_after_fit_and_a_second_fit_lose_no_batch(files, tmp_path):
    def twice(record):
        loader = rs.ResumableLoader(shuffled(files), 4)
        for _ in range(2):
            model, trainer = lightning_parts(tmp_path / "twice", record, max_steps=3)
            trainer.fit(model, loader)
        record(0, flat(batch["id"].tolist() for batch in loader))

    assert sorted(flat(whole(job(tmp_path, 1, twice)).values())) == list(range(ROWS))
    data = lambda: data_module(shuffled(files), 4)  # noqa: E731
    first = whole(fit(tmp_path, data, max_steps=5))
    rest = whole(fit(tmp_path, data, max_steps=12, resume=tmp_path / "end.ckpt"))
    assert sorted(flat((first | rest).values())) == list(range(ROWS))


def test_a_changed_pipeline_needs_allow(files, tmp_path):
    first = whole(fit(tmp_path / "first", lambda: rs.ResumableLoader(shuffled(files), 4), max_steps=5))
    options = {"max_epochs": 1, "resume": tmp_path / "first" / "batch-3.ckpt"}
    error = fit(tmp_path, lambda: rs.ResumableLoader(shuffled(files, 1), 4), **options)[1]
    assert isinstance(error, rs.StateMismatchError) and "ResumableDataModule(" in str(error)
    rest = whole(fit(tmp_path, lambda: data_module(shuffled(files, 1), 4, allow={"pipeline"}), **options))
    assert sorted(flat((first | rest).values())) == list(range(ROWS)) and min(rest) == 4


def test_a_checkpoint_without_a_data_state(files, tmp_path):
    whole(fit(tmp_path / "stock", lambda: DataLoader([{"id": 0}] * 9), max_steps=2))
    options = {"max_steps": 3, "resume": tmp_path / "stock" / "end.ckpt"}
    for make in (rs.ResumableLoader, data_module, Wrapper):
        assert 'on_missing_state="restart"' in str(fit(tmp_path, partial(make, shuffled(files)), **options)[1])
    steps, (_, warned) = fit(tmp_path, lambda: data_module(shuffled(files), on_missing_state="restart"), **options)
    assert steps == {3: [next(iter(shuffled(files)))["id"]]} and "starts again" in warned[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_loaders_are_refused_where_they_would_lose_rows(files, tmp_path, workers):
    line = "trainer.fit(model, rs.ResumableLoader("
    steps, error = fit(tmp_path, lambda: StatefulDataLoader(shuffled(files), 4, num_workers=workers), max_steps=2)
    assert not steps and isinstance(error, rs.ResumableError) and line in str(error)
    plain = lambda: DataLoader(shuffled(files), 4, num_workers=workers)  # noqa: E731
    assert len(whole(fit(tmp_path, plain, max_steps=2))) == 2
    steps, error = fit(tmp_path, plain, max_steps=4, resume=tmp_path / "batch-1.ckpt")
    assert not steps and isinstance(error, rs.ResumableError) and line in str(error)


@pytest.mark.parametrize(("ranks", "kind"), [(1, "loader"), (3, "loader"), (2, "module"), (2, "torch"), (2, "wrapper")])
def test_each_validation_sees_each_row_once(files, tmp_path, ranks, kind):
    def held_out():
        return shuffled(files).filter(lambda row: row["id"] < 43)

    arguments = {"max_steps": 4, "val_check_interval": 2}
    if kind == "module":
        outcome = fit(tmp_path, lambda: data_module(shuffled(files), 4, val=held_out()), ranks, **arguments)
    else:
        val = lambda: {"torch": DataLoader, "wrapper": Wrapper}.get(kind, rs.ResumableLoader)(held_out(), 4)  # noqa: E731
        outcome = fit(tmp_path, lambda: rs.ResumableLoader(shuffled(files), 4), ranks, val=val, **arguments)
    steps = whole(outcome)
    assert steps.pop(-3) == steps.pop(-5) == list(range(43)) and outcome[1][1] == []
    assert len(set(flat(steps.values()))) == 16 * ranks


def test_test_and_predict_see_each_row_once(files, tmp_path):
    def run(record):
        model, trainer = lightning_parts(tmp_path, record, ranks=2)
        data = data_module(test=load(files), predict=shuffled(files, origin_column="origin"), eval_batch_size=5)
        trainer.test(model, data)
        trainer.predict(model, data)
        trainer.predict(model, rs.ResumableLoader(load(files), 5))

    assert whole(job(tmp_path, 2, run)) == {-1: sorted([*range(ROWS)] * 3)}


def test_careless_uses_of_the_training_loader_are_refused(files, tmp_path):
    def validates_on_it(record):
        model, trainer = lightning_parts(tmp_path, record, max_steps=3, val_check_interval=2)
        trainer.fit(model, loader := rs.ResumableLoader(shuffled(files)), loader)

    def loads_late(record):
        model, trainer = lightning_parts(tmp_path, record, max_steps=3)
        state = (loader := rs.ResumableLoader(shuffled(files))).state_dict()
        model.on_train_start = lambda: loader.load_state_dict(state)
        trainer.fit(model, loader)

    assert "a loader of its own" in str(job(tmp_path, 1, validates_on_it)[1])
    assert "before trainer.fit" in str(job(tmp_path, 1, loads_late)[1])


def test_two_loaders_of_which_the_shorter_starts_again(files, tmp_path):
    def run(resume=None):
        def function(record):
            model, trainer = lightning_parts(tmp_path, record, max_epochs=1)
            model.on_before_batch_transfer = lambda batch, _: {"id": torch.cat([batch[0]["id"], 100 + batch[1]["id"]])}
            loaders = [rs.ResumableLoader(shuffled(files), 6), rs.ResumableLoader(shuffled(files), 16)]
            trainer.fit(model, loaders, ckpt_path=resume)

        return whole(job(tmp_path, 1, function))

    expected = run()
    assert sorted(flat(expected[step][6:] for step in (4, 5, 6))) == list(range(100, 100 + ROWS))
    for step in (2, 3, 4):
        assert run(tmp_path / f"batch-{step}.ckpt") == from_step(expected, step + 1)
        run()


def test_a_ramp_resumes_from_every_step_and_a_checkpoint_gives_documents(files, tmp_path):
    def run(name, **more):
        return whole(fit(tmp_path / name, lambda: rs.ResumableLoader(shuffled(files), ramp), max_steps=6, **more))

    ramp = {0: 1, 3: 3}
    expected = run("unbroken")
    assert [len(rows) for rows in expected.values()] == [1, 1, 1, 3, 3, 3]
    for step in (2, 3):  # Lightning has fetched the next batch by then
        assert run("later", resume=tmp_path / "unbroken" / f"batch-{step}.ckpt") == from_step(expected, step + 1)
    saved = tmp_path / "unbroken" / "batch-2.ckpt"
    with pytest.raises(ValueError, match="ramps its batch size"):
        shuffled(files).documents(saved, step=5)
    for checkpoint in (saved, torch.load(saved)):
        documents = shuffled(files).documents(checkpoint, step=5, global_batch=ramp)
        assert sorted(each.row["id"] for each in documents) == expected[5]


def test_ranks_that_lightning_has_not_joined_are_refused(files, tmp_path):
    def run(record):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
            del os.environ[name]
        model, trainer = lightning_parts(tmp_path, record, max_steps=1)
        trainer.fit(model, rs.ResumableLoader(shuffled(files), 2))

    assert "a model of its own" in str(job(tmp_path, 2, run)[1])


@pytest.mark.parametrize("loader", [rs.ResumableLoader, DataLoader])
def test_a_validation_without_an_end_needs_a_limit(files, tmp_path, loader):
    def validate(**limit):
        def record(step, ids):
            record.batches += 2

        record.batches = 0
        model, trainer = lightning_parts(tmp_path, record, **limit)
        trainer.validate(model, loader(shuffled(files).repeat(None), 4), verbose=False)
        return record.batches

    assert validate(limit_val_batches=20) == 20
    with pytest.raises(rs.ResumableError, match="has no end"):
        validate()


def test_a_global_batch_that_cannot_be_kept_is_refused(files, tmp_path):
    whole(fit(tmp_path, lambda: rs.ResumableLoader(shuffled(files), 4), max_steps=2, schedule={0: 2}))
    options = {"max_steps": 3, "resume": tmp_path / "end.ckpt"}
    for size, more in ((3, {}), (2, {"schedule": {0: 2}})):
        error = fit(tmp_path / "later", partial(rs.ResumableLoader, shuffled(files), size), **options, **more)[1]
        assert isinstance(error, rs.StateMismatchError) and "change_global_batch=True" in str(error)
    steps = whole(fit(tmp_path / "later", lambda: rs.ResumableLoader(shuffled(files), 2), schedule={0: 4}, **options))
    assert len(steps[3]) == 8


WRAPPERS = {
    "holds back": lambda one, other: (batch for batch, _ in itertools.pairwise(one)),
    "drops": lambda one, other: (batch for number, batch in enumerate(one) if number != 3),
    "splits": lambda one, other: ({"id": half} for batch in one for half in batch["id"].chunk(2)),
    "chains": itertools.chain,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_that_hides_the_position_is_refused(files, tmp_path, wrapper):
    def data():
        return WRAPPERS[wrapper](*(rs.ResumableLoader(shuffled(files), 8) for _ in range(2)))

    assert "no checkpoint could tell which rows" in str(fit(tmp_path, data, max_epochs=1)[1])


def test_a_loader_that_a_hook_reads_is_left_alone(files, tmp_path):
    def run(record):
        model, trainer = lightning_parts(tmp_path, record, max_steps=3, val_check_interval=1, num_sanity_val_steps=0)
        own, seen = rs.ResumableLoader(load(files), 2), []
        model.on_train_start = model.on_validation_epoch_end = lambda: seen.extend(next(iter(own))["id"].tolist())
        trainer.fit(model, Wrapper(shuffled(files), 4), Wrapper(shuffled(files), ROWS))
        return seen, len(torch.load(tmp_path / "batch-2.ckpt")["resumable_streams"])

    assert job(tmp_path, 1, run)[1] == ((list(range(8)), 1), [])


def test_the_tuners_trial_costs_no_rows(files, tmp_path):
    def run(record):
        from lightning.pytorch.tuner import Tuner

        model, trainer = lightning_parts(tmp_path, record, max_epochs=1, default_root_dir=tmp_path)
        loader = rs.ResumableLoader(shuffled(files), 4)
        Tuner(trainer).lr_find(model, loader, num_training=3, update_attr=False, early_stop_threshold=None)
        record.path.unlink()
        trainer.fit(model, loader)

    assert sorted(flat(whole(job(tmp_path, 1, run)).values())) == list(range(ROWS))


@pytest.mark.parametrize("group", [None, "peers"])
def test_the_group_comes_from_the_strategy_and_a_given_one_is_checked(files, tmp_path, group):
    def run(record):
        from lightning.pytorch.strategies import ModelParallelStrategy

        rank, strategy = int(os.environ["RANK"]), ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        model, trainer = lightning_parts(tmp_path, lambda _, ids: record(rank, ids), 4, max_epochs=1, strategy=strategy)
        type(model).configure_model = lambda self: None
        trainer.callbacks.pop()  # it would save
        trainer.fit(model, rs.ResumableLoader(shuffled(files), 4, group=group and [rank & 2, rank | 1]))

    outcome = job(tmp_path, 4, run)
    if group:
        assert "The data-parallel group of this rank is [0, 2]" in str(outcome[1])
    else:
        rows = whole(outcome)
        assert rows[0] == rows[1] and rows[2] == rows[3] and sorted(rows[0] + rows[2]) == list(range(ROWS))


def test_a_trainer_without_the_callback_is_refused(files, tmp_path):
    def run(resume):
        def function(record):
            model, trainer = lightning_parts(tmp_path, record, max_steps=4)
            assert "DataStateCallback" in [
                type(each).__name__ for each in pickle.loads(pickle.dumps(trainer.callbacks[:1]))
            ]
            del trainer.callbacks[0]
            trainer.fit(model, rs.ResumableLoader(shuffled(files)), ckpt_path=resume)

        return str(job(tmp_path, 1, function)[1])

    whole(fit(tmp_path, lambda: rs.ResumableLoader(shuffled(files)), max_steps=2))
    assert "lacks the callback" in run(None) and "lacks the callback" in run(tmp_path / "end.ckpt")


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_the_callback_imports_nothing_of_the_package(tmp_path, package):
    program = f"""import sys, {package}
print({package}.Trainer(logger=False).callbacks, "resumable_streams" in sys.modules)"""
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "DataStateCallback" in printed and printed.endswith("False\n")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_checkpoint_of_state_format_2_goes_on(tmp_path, ranks):
    saved = Path(__file__).parents[1] / "fixtures" / "v2" / "lightning.ckpt"  # by 9e57db3, on 2 ranks, after step 2
    loader = lambda: rs.ResumableLoader([{"id": row} for row in range(ROWS)], 2)  # noqa: E731
    steps = whole(fit(tmp_path, loader, ranks, resume=saved, max_steps=4, accumulate_grad_batches=2))
    assert steps == {3: list(range(16, 24)), 4: list(range(24, 32))}


@pytest.mark.parametrize("limit", [None, 2, 6])
@pytest.mark.parametrize("is_new_each_epoch", [False, True])
def test_each_epoch_goes_on_where_the_last_one_stopped(files, tmp_path, limit, is_new_each_epoch):
    def run(resume=None):
        def function(record):
            options = {"max_steps": 18, "limit_train_batches": limit, "reload_dataloaders_every_n_epochs": 1}
            model, trainer = lightning_parts(tmp_path / str(bool(resume)), record, **options)
            kept = rs.ResumableLoader(shuffled(files), 8)
            type(model).train_dataloader = lambda _: (
                rs.ResumableLoader(shuffled(files), 8) if is_new_each_epoch else kept
            )
            trainer.fit(model, ckpt_path=resume)
            return trainer.current_epoch

        return job(tmp_path, 1, function)

    steps, (epochs, _) = run()
    assert epochs == 18 // (limit or 6) and steps[1] != steps[7]
    for first in (1, 7, 13):
        assert sorted(flat(steps[step] for step in range(first, first + 6))) == list(range(ROWS))
    assert whole(run(tmp_path / "False" / "epoch-0.ckpt")) == from_step(steps, (limit or 6) + 1)
