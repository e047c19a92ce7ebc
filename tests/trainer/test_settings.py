"""Each setting of Trainer that touches data is obeyed or refused."""

import dataclasses
from pathlib import Path

import pytest
import torch

import resumable_streams as rs
from tests.support.data import flat
from tests.support.jobs import job, whole
from tests.support.models import byte_tokenizer, transformers

pytest.importorskip("accelerate")
from resumable_streams.trainer import ResumableTrainer, ResumableTrainerMixin

ROWS = [{"number": number} for number in range(400)]


class Model(torch.nn.Module):
    """Its weight adds up the numbers that it was trained on. It runs out of memory as `fits` says."""

    def __init__(self, fits=lambda numbers: True):
        super().__init__()
        self.weight, self.fits, self.batches = torch.nn.Parameter(torch.zeros(1)), fits, []

    def forward(self, number):
        if not self.fits(number):
            raise RuntimeError("CUDA out of memory.")
        self.batches.append(number.tolist())
        return {"loss": -(self.weight * number).mean()}


def trainer_for(folder, model=None, kind=ResumableTrainer, data=None, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "lr_scheduler_type": "constant", "optim": "sgd"}
    usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 8, "max_grad_norm": 0, "learning_rate": 1}
    arguments = transformers.TrainingArguments(str(folder), **quiet | usual | options)
    return kind(model or Model(), arguments, train_dataset=rs.resumable(ROWS) if data is None else data)


def test_the_docs_have_each_setting_of_the_loader():
    table = (Path(__file__).parents[2] / "docs" / "trainer.md").read_text()
    names = [each.name for each in dataclasses.fields(transformers.trainer_pt_utils.AcceleratorConfig)]
    words = ("data", "batch_size", "sampling", "column", "seed")
    names += [
        each.name
        for each in dataclasses.fields(transformers.TrainingArguments)
        if any(word in each.name for word in words)
    ]
    assert len(names) > 15 and [name for name in names if f"`{name}`" not in table] == []


class OwnSampler(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return [0, 0, 1, 1]


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(ROWS)


class ReadsAhead(ResumableTrainer):
    def get_train_dataloader(self):
        return iter(list(super().get_train_dataloader()))


@pytest.mark.parametrize(
    ("bases", "problem"),
    [
        ((ResumableTrainerMixin, OwnSampler), "OwnSampler._get_train_sampler chooses its own order"),
        ((OwnSampler, ResumableTrainer), "OwnSampler._get_train_sampler chooses its own order"),
        ((ResumableTrainerMixin, OwnLoader), "OwnLoader.get_train_dataloader chooses its own order"),
        ((OwnLoader, ResumableTrainer), "no checkpoint could tell which rows"),
        ((ReadsAhead,), "no checkpoint could tell which rows"),
    ],
)
def test_a_subclass_with_an_order_of_its_own_is_refused(tmp_path, bases, problem):
    trainer = trainer_for(tmp_path, kind=type("Mine", bases, {}), data=ROWS)
    with pytest.raises(rs.ResumableError, match=problem):
        trainer.train()
    assert trainer.model.batches == []


def test_a_stream_needs_no_sampler_and_a_callback_may_look_at_the_loader(tmp_path):
    class Looks(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            next(iter(trainer.get_train_dataloader()))

    trainer = trainer_for(tmp_path, kind=type("Mine", (ResumableTrainerMixin, OwnSampler), {}))
    trainer.add_callback(Looks())
    trainer.train()
    assert flat(trainer.model.batches) == list(range(32))
    assert trainer.resumable_loader.progress().rows == 32


def test_split_batches_divides_the_batch_among_the_ranks(tmp_path):
    def run(ranks, size=8, resume=None):
        def function(record):
            options = {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": size}
            trainer = trainer_for(tmp_path, **options)
            trainer.train(resume)
            for step, numbers in enumerate(reversed(trainer.model.batches)):
                record(4 - step, numbers)

        return job(tmp_path, ranks, function)

    expected = {step + 1: list(range(8 * step, 8 * step + 8)) for step in range(4)}
    assert whole(run(2)) == expected
    assert whole(run(1, resume=str(tmp_path / "checkpoint-2"))) == {3: expected[3], 4: expected[4]}
    assert "must be a multiple of the 2 ranks" in str(run(2, size=7)[1])


@pytest.mark.parametrize(
    ("size", "fits", "found"),
    [
        (8, lambda numbers: len(numbers) <= 5, 4),
        (2, lambda numbers: True, 2),
        (8, lambda numbers: len(numbers) <= 4 or numbers[0] < 24, 4),  # after a step, which must be taken back
    ],
)
def test_auto_find_batch_size_resumes_with_the_global_batch(tmp_path, size, fits, found):
    (unbroken := trainer_for(tmp_path, auto_find_batch_size=True)).train()
    trainer = trainer_for(tmp_path, Model(fits), auto_find_batch_size=True, per_device_train_batch_size=size)
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert trainer.model.batches[-16 // found :] == [list(range(at, at + found)) for at in range(16, 32, found)]
    assert trainer.model.weight.item() == unbroken.model.weight.item()


def test_auto_find_batch_size_does_not_start_a_long_run_again(tmp_path):
    trainer = trainer_for(tmp_path, Model(lambda numbers: numbers[0] < 100), auto_find_batch_size=True, max_steps=20)
    with pytest.raises(rs.ResumableError, match="ran out after 13 steps"):
        trainer.train()


@pytest.mark.parametrize(
    "options", [{}, {"data": ROWS[:20]}, {"data": ROWS[:20], "max_steps": -1, "num_train_epochs": 1.5}]
)
def test_a_finished_job_trains_no_more(tmp_path, options):
    (first := trainer_for(tmp_path, **options)).train()
    (again := trainer_for(tmp_path, **options)).train(True)
    assert again.model.batches == [] and again.state.global_step == first.state.global_step
    assert again.model.weight.item() == first.model.weight.item()


def test_a_collator_with_a_seed_masks_alike_in_workers_and_after_a_resume():
    def loader(seed=0, **options):
        collator = transformers.DataCollatorForLanguageModeling(byte_tokenizer(mask_token="<s>"), seed=seed)
        return rs.ResumableLoader([{"input_ids": list(range(5, 200))}] * 8, 2, collate_fn=collator, **options)

    def labels(batches):
        return [batch["labels"].tolist() for batch in batches]

    expected = labels(loader())
    assert expected[0] != expected[1] and expected != labels(loader(seed=1))
    with loader(num_workers=1, collate_in="workers") as in_workers:
        assert labels(in_workers) == expected
    first, later = loader(), loader()
    next(iter(first))
    later.load_state_dict(first.state_dict())
    assert labels(later) == expected[1:] and later.collate_fn.seed == 0
