import contextlib
import itertools
import logging
import os

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from tests.support.data import flat, load, write_shards
from tests.support.jobs import job, whole
from tests.support.marks import quick_first

pytest.importorskip("accelerate")
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig, skip_first_batches

from resumable_streams.accelerate import register

ROWS = 157


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [90, 7, 60])


def shuffled(files, seed=0, **options):
    return rs.resumable(load(files).shuffle(seed=seed, buffer_size=10), **options)


class Subclass(rs.ResumableLoader):
    def __iter__(self):
        yield from super().__iter__()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def training(folder, stream, *, resume=None, options=None, accumulation=3, steps=8, size=2, workers=0, kind="plain"):
    """Accelerate's usual loop. It saves after every batch, as `folder`/<batches of this job>."""

    def run(record):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
        model = torch.nn.Linear(1, 1)
        loader = (Subclass if kind == "subclass" else rs.ResumableLoader)(stream(), size, workers)
        loader = register(accelerator, loader, **options or {})
        loader = Wrapper(loader) if kind == "wrapper" else loader
        model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0), loader)
        step = 0
        if resume:
            accelerator.load_state(resume)
            step = int((resume / "step").read_text())
        while step < steps:
            for batch in loader:
                record(step + 1, batch["id"].tolist())
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch["id"].float()[:, None]).mean())
                    optimizer.step()
                    optimizer.zero_grad()
                step += accelerator.sync_gradients
                accelerator.save_state(saved := folder / str(record.batches))
                (saved / "step").write_text(str(step))
                if step == steps:
                    break

    return run


@pytest.mark.parametrize("kind", quick_first(1, ["wrapper", "plain", "subclass"]))
def test_killed_on_two_ranks_and_resumed_on_one_or_three(files, tmp_path, kind):
    def run(name, ranks, kill_at=None, **more):
        loop = training(tmp_path / name, lambda: shuffled(files), kind=kind, steps=16, **more)
        return job(tmp_path, ranks, loop, kill_at)

    expected = whole(run("unbroken", 2, workers=1))
    assert len(set(flat(expected[step] for step in range(1, 15)))) == ROWS and expected[14] != expected[1]
    assert run("first", 2, kill_at=12, workers=1)[1] is None
    for ranks, saved in ((1, 9), (3, 9), (3, 11)):  # the last is in the middle of step 4
        steps = whole(run(f"on-{ranks}", ranks, resume=tmp_path / "first" / str(saved)))
        last = 13  # the next step has the epoch's last row, once for each rank
        assert [steps[step] for step in range(4, last + 1)] == [expected[step] for step in range(4, last + 1)]
        assert min(steps) == 4


def test_a_changed_pipeline_needs_allow(files, tmp_path):
    def run(seed, **more):
        return job(tmp_path, 1, training(tmp_path / f"seed-{seed}", lambda: shuffled(files, seed), size=1, **more))

    first, resume = whole(run(0, steps=2)), tmp_path / "seed-0" / "5"  # in the middle of step 2
    steps, error = run(1, resume=resume)
    assert not steps and isinstance(error, rs.StateMismatchError) and "accelerate.register(" in str(error)
    rest = whole(run(1, resume=resume, options={"allow": {"pipeline"}}, steps=52))
    assert len(set(flat([first[1], *rest.values()]))) == 52 * 3 == ROWS - 1


def test_a_global_batch_that_cannot_be_kept(files, tmp_path):
    def run(name, **more):
        return job(tmp_path, 1, training(tmp_path / name, lambda: shuffled(files), **more))

    first, resume = whole(run("first", steps=2)), tmp_path / "first" / "6"
    assert "change_global_batch=True" in str(run("refused", size=4, resume=resume)[1])
    steps = whole(run("meant", size=4, resume=resume, options={"change_global_batch": True}))
    assert len(steps[3]) == 12 and not set(steps[3]) & set(flat(first.values()))


def test_a_checkpoint_without_a_data_state(files, tmp_path):
    def stock(record):
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
        accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
        accelerator.save_state(tmp_path / "stock")
        (tmp_path / "stock" / "step").write_text("0")

    def run(**more):
        return job(tmp_path, 1, training(tmp_path / "out", lambda: shuffled(files), steps=1, **more))

    job(tmp_path, 1, stock)
    assert 'on_missing_state="restart"' in str(run(resume=tmp_path / "stock")[1])
    steps, (_, warned) = run(resume=tmp_path / "stock", options={"on_missing_state": "restart"})
    assert steps == whole(run()) and "starts again" in warned[0]


@pytest.mark.parametrize("loads_first", [True, False])
def test_a_program_that_saves_and_loads_the_loader_itself_keeps_working(files, tmp_path, loads_first):
    def run(record):
        accelerator = Accelerator(cpu=True)
        loader = register(accelerator, rs.ResumableLoader(shuffled(files), 4))
        seen = next(iter(loader))["id"].tolist()
        loader.save(tmp_path / "out", extra={"step": 1})
        accelerator.save_state(tmp_path / "out")

        accelerator = Accelerator(cpu=True)
        loader = register(accelerator, rs.ResumableLoader(shuffled(files, seed=1), 4), allow={"pipeline"})
        calls = [lambda: loader.load(tmp_path / "out", {"pipeline"}), lambda: accelerator.load_state(tmp_path / "out")]
        assert {"step": 1} in [call() for call in (calls if loads_first else calls[::-1])]
        return sorted(seen + flat(batch["id"].tolist() for batch in loader))

    assert job(tmp_path, 1, run)[1] == (list(range(ROWS)), [])


def test_a_loader_must_be_registered_and_skips_no_batches(files, tmp_path, caplog):
    def run(record):
        accelerator = Accelerator(cpu=True)
        for loader in (rs.ResumableLoader(shuffled(files)), Subclass(shuffled(files))):
            for call in (accelerator.prepare, skip_first_batches):
                with pytest.raises(rs.ResumableError, match=r"loader = register\(accelerator, loader\)"):
                    call(loader)
            assert accelerator.prepare(register(accelerator, loader)) is loader
            with pytest.raises(rs.ResumableError, match="Remove the call"):
                accelerator.skip_first_batches(loader, 3)
        logging.getLogger("resumable_streams").addHandler(logging.FileHandler(tmp_path / "log"))
        next(iter(accelerator.prepare(Wrapper(rs.ResumableLoader(shuffled(files))))))

    whole(job(tmp_path, 1, run))
    assert "does not keep this loader's position" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("accumulates", [True, False])
@pytest.mark.parametrize(("reader", "is_refused"), [("ahead", True), ("a step at once", False)])
def test_a_save_is_refused_while_batches_are_held_back(files, tmp_path, reader, is_refused, accumulates):
    def run(record):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        batches = iter(register(accelerator, rs.ResumableLoader(shuffled(files))))
        if reader == "ahead":
            batches = (batch for batch, _ in itertools.pairwise(batches))
        for _ in range(2):
            for _ in list(itertools.islice(batches, 2)) if reader != "ahead" else itertools.islice(batches, 2):
                with accelerator.accumulate() if accumulates else contextlib.nullcontext():
                    accelerator.backward(torch.ones((), requires_grad=True))
        accelerator.save_state(tmp_path / "out")

    assert ("holds back batches" in str(job(tmp_path, 1, run)[1])) == is_refused
    assert (tmp_path / "out" / "data_loader").exists() != is_refused


def test_the_group_comes_from_the_accelerator_and_a_given_one_is_checked(files, tmp_path):
    def run(record):
        accelerator, rank = Accelerator(cpu=True), torch.distributed.get_rank()
        # Accelerate builds these only on a GPU.
        accelerator.state.parallelism_config = split = ParallelismConfig(dp_shard_size=2, tp_size=2)
        accelerator.state.device_mesh = split.build_device_mesh("cpu")
        for group in ([0, 1] if rank < 2 else [2, 3], range(4)):
            with pytest.raises(rs.ResumableError, match="The data-parallel group of this rank is"):
                register(accelerator, rs.ResumableLoader(shuffled(files), group=group))
        register(accelerator, rs.ResumableLoader(shuffled(files), group=[rank % 2, rank % 2 + 2]))
        for batch in register(accelerator, rs.ResumableLoader(shuffled(files), 6)):
            record(rank, batch["id"].tolist())

    rows = whole(job(tmp_path, 4, run))
    assert rows[0] == rows[1] and rows[2] == rows[3] and len({*rows[0], *rows[2]}) == ROWS


def test_split_batches_is_refused(files, tmp_path):
    def run(record):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
        register(accelerator, rs.ResumableLoader(shuffled(files), 4))

    assert "Turn split_batches off" in str(job(tmp_path, 2, run)[1])


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_deepspeeds_micro_batch_is_the_loaders(files, tmp_path):
    def run(micro_batch):
        def function(record):
            from accelerate import DeepSpeedPlugin, PartialState

            os.environ.update(DS_ACCELERATOR="cpu")
            PartialState(cpu=True)  # with cpu=True, the Accelerator itself would leave DeepSpeed out
            config = {"train_micro_batch_size_per_gpu": micro_batch, "train_batch_size": "auto"}
            plugin = DeepSpeedPlugin(config | {"gradient_accumulation_steps": 3, "zero_optimization": {"stage": 0}})
            accelerator, model = Accelerator(deepspeed_plugin=plugin), torch.nn.Linear(1, 1)
            loader = register(accelerator, rs.ResumableLoader(shuffled(files), 4))
            model, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0), loader)
            return model.train_batch_size()

        return job(tmp_path, 2, function)[1]

    found = run("auto")
    assert found == (4 * 3 * 2, []), getattr(found, "trace", found)
    assert "is 2, and the loader's batch size is 4" in str(run(2))


@pytest.mark.parametrize(
    ("ranks", "dispatch", "workers", "context"),
    quick_first(
        3, [(2, None, 2, None), (3, None, 0, None), (3, False, 0, None), (2, False, 2, None), (2, False, 1, "spawn")]
    ),
)
def test_torchdatas_loader_through_prepare_gives_each_row_once(files, tmp_path, ranks, dispatch, workers, context):
    def run(record):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        options = {"num_workers": workers, "multiprocessing_context": context, "persistent_workers": workers == 1}
        loader = accelerator.prepare(StatefulDataLoader(shuffled(files).select_columns("id"), 8, **options))
        return [flat(accelerator.gather_for_metrics(batch["id"]).tolist() for batch in loader) for _ in range(2)]

    (first, second), warned = job(tmp_path, ranks, run)[1]
    assert sorted(first) == sorted(second) == list(range(ROWS)) and first != second
    assert workers == 2 or "register(accelerator, rs.ResumableLoader(" in warned[0]  # a worker's warning stays there


@pytest.mark.parametrize(("stateful", "remedy"), [(False, "Drop rank="), (True, "Drop use_stateful_dataloader")])
def test_what_accelerates_loader_cannot_do_is_refused(files, tmp_path, stateful, remedy):
    def run(record):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful))
        place = {} if stateful else {"rank": accelerator.process_index, "world_size": 2}
        list(accelerator.prepare(DataLoader(shuffled(files, **place).select_columns("id"), 4)))

    error = job(tmp_path, 2, run)[1]
    assert isinstance(error, rs.ResumableError) and remedy in str(error)


def test_a_loader_that_accelerate_was_told_not_to_divide_reads_its_own_lanes(files, tmp_path):
    def run(record):
        from accelerate.data_loader import prepare_data_loader

        Accelerator(cpu=True)
        for batch in prepare_data_loader(DataLoader(shuffled(files), 4), num_processes=1, process_index=0):
            record(1, batch["id"].tolist())

    assert whole(job(tmp_path, 2, run)) == {1: list(range(ROWS))}


def test_an_evaluation_of_the_same_stream_leaves_the_training_where_it_is(files, tmp_path):
    def run(record):
        stream = shuffled(files).select_columns("id")
        accelerator = Accelerator(cpu=True)
        loader = register(accelerator, rs.ResumableLoader(stream, 50))
        held_out = accelerator.prepare(DataLoader(stream, 50))
        for batch in loader:
            record(1, batch["id"].tolist())
            assert len(list(held_out)) == 4

    assert whole(job(tmp_path, 1, run)) == {1: list(range(ROWS))}


def test_a_ramp_resumes_and_its_documents_need_it(files, tmp_path):
    def steps_of(name, **more):
        loop = training(tmp_path / name, lambda: shuffled(files), size={0: 1, 6: 3, 24: 2}, accumulation=2, **more)
        return whole(job(tmp_path / name, 1, loop))

    expected = steps_of("unbroken")
    assert [len(rows) for rows in expected.values()] == [2, 2, 2, 6, 6, 6, 4, 4]
    saved = tmp_path / "unbroken" / "8"
    assert steps_of("resumed", resume=saved) == {step: expected[step] for step in range(5, 9)}
    with pytest.raises(ValueError, match="ramps its batch size"):
        shuffled(files).documents(saved, step=8, saved_step=4)
    documents = shuffled(files).documents(saved, step=8, saved_step=4, global_batch={0: 2, 6: 6, 24: 4})
    assert sorted(each.row["id"] for each in documents) == expected[8]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the frameworks join the ranks by themselves")
@pytest.mark.parametrize("remedy", ["Accelerator(cpu=True)", "use_cpu=True"])
def test_ranks_on_cpu_that_would_train_separate_models_are_refused(files, tmp_path, remedy):
    from tests.support.training import shuffled, train

    if remedy == "use_cpu=True":
        error = train(tmp_path / "out", shuffled(files), ranks=2, use_cpu=False)[1][0]
    else:
        error = job(tmp_path, 2, lambda _: list(register(Accelerator(), rs.ResumableLoader(load(files)))))[1]
    assert "a model of its own" in str(error) and remedy in str(error)
