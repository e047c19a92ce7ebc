import pytest

import resumable_streams as rs
from tests.support.data import load, write_shards
from tests.support.jobs import job

pytest.importorskip("transformers")
import torch
from transformers import Trainer, TrainingArguments

from resumable_streams.trainer import ResumableTrainer
from tests.support.training import KILL, finished, masking_collator, shuffled, tiny_gpt2, train

ROWS = 100


class Echo(torch.nn.Module):
    """Its loss and its prediction are a row's first token, so the loss over all rows is their mean."""

    def forward(self, input_ids, labels):
        return {"loss": input_ids[:, 0].float().mean(), "logits": input_ids[:, 0]}


def padded(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize(
    ("kind", "ranks", "workers", "dispatch"),
    [
        (Trainer, 1, 2, None),
        (Trainer, 2, 0, None),
        (Trainer, 3, 2, None),
        (Trainer, 3, 1, False),
        (ResumableTrainer, 1, 0, None),
        (ResumableTrainer, 2, 2, None),
        (ResumableTrainer, 3, 0, None),
    ],
)
def test_evaluation_and_prediction_see_each_row_once(tmp_path, kind, ranks, workers, dispatch):
    files = write_shards(tmp_path / "data", "jsonl", [60, 7, 33])

    def run(record):
        varies = kind is ResumableTrainer  # Accelerate's default needs batches of one shape, for any stream
        stream = rs.resumable(load(files), origin_column="origin" if varies else None)
        stream = stream.map(lambda row: {"input_ids": [row["id"]] * (2 + varies * (row["id"] % 7))})
        arguments = TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_eval_batch_size=5 if ranks < 3 else 4,
            dataloader_num_workers=workers,
            accelerator_config={"dispatch_batches": dispatch},
            remove_unused_columns=not varies,
            disable_tqdm=True,
        )
        trainer = kind(Echo(), arguments, padded, eval_dataset=stream)
        return [trainer.evaluate()["eval_loss"] for _ in range(2)], trainer.predict(stream).predictions.tolist()

    result = job(tmp_path, ranks, run)[1]
    assert isinstance(result, tuple), result.trace
    (losses, predictions), warned = result
    assert sorted(predictions) == list(range(ROWS)) and warned == []
    # On 3 ranks the last step is filled up with repeats, which count in its loss as they do for a map-style dataset.
    assert losses[0] == losses[1] == pytest.approx(49.5, abs=2 if (ranks, workers) in ((1, 2),) or ranks == 3 else 1e-4)


def test_a_packed_hold_out_has_the_same_rows_on_every_layout(tmp_path):
    files = write_shards(tmp_path / "data", "jsonl", [60, 7, 33])
    held_out = lambda: rs.resumable(load(files)).map(lambda row: {"input_ids": [row["id"]] * 3}).pack(7)  # noqa: E731

    def run(record):
        arguments = TrainingArguments(tmp_path, use_cpu=True, dataloader_num_workers=2, disable_tqdm=True)
        return ResumableTrainer(Echo(), arguments, padded).predict(held_out()).predictions.tolist()

    assert job(tmp_path, 3, run)[1] == ([row["input_ids"][0] for row in held_out()], [])


def test_evaluating_the_training_stream_moves_neither(tmp_path):
    dataset = shuffled(write_shards(tmp_path / "data", "jsonl", [30, 7, 25]))

    def make_trainer(data, arguments):
        stream = rs.resumable(data)
        return ResumableTrainer(tiny_gpt2(), TrainingArguments(**arguments), masking_collator, stream, stream)

    def ids(steps):
        return {step: [call["ids"] for call in calls] for step, calls in steps.items()}

    options = {"ranks": 2, "make_trainer": make_trainer}
    evaluating = {**options, "eval_strategy": "steps", "eval_steps": 1, "prediction_loss_only": True}
    expected = ids(finished(train(tmp_path / "plain", dataset, **options))[0])
    first, _ = train(tmp_path / "run", dataset, stop=(KILL, "after", 5), **evaluating)
    rest, _ = finished(train(tmp_path / "run", dataset, resume=True, **evaluating))
    assert ids(first | rest) == expected
