"""Time from `train(resume_from_checkpoint=...)` to the end of the first resumed step, beside stock Trainer."""

import contextlib
import io
import json
import shutil
import time
from pathlib import Path

import transformers
from transformers import AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from resumable_streams.state import checkpoint
from resumable_streams.trainer import ResumableTrainer
from tests.support.data import load
from tests.support.training import tiny_gpt2

from . import harness
from .harness import shards

BATCH = 32


class FirstStep(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        self.ended, control.should_training_stop = time.perf_counter(), True


def run():
    transformers.logging.set_verbosity_error()
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.pad_token = tokenizer.eos_token

    def tokenize(batch):
        tokens = tokenizer(batch["text"], truncation=True, max_length=32, padding="max_length")["input_ids"]
        tokens = [[token % 512 for token in row] for row in tokens]
        return {"input_ids": tokens, "labels": tokens}

    dataset = (
        load(shards("jsonl", 85_000, 500, count=4)).shuffle(seed=0, buffer_size=10_000).map(tokenize, batched=True)
    )
    folder = harness.folder / "trainer"
    shutil.rmtree(folder, ignore_errors=True)

    def one_step(kind, resume=None, **options):
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            max_steps=20_000,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        trainer = kind(tiny_gpt2(), arguments, train_dataset=dataset, callbacks=[clock := FirstStep()])
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train(resume)
        return clock.ended - start, trainer

    # Training 10,000 steps would only change the weights, so the checkpoint of step 1 is moved on to each step.
    _, trainer = one_step(ResumableTrainer, save_steps=1)
    saved, loader = folder / "checkpoint-1", trainer.get_train_dataloader().loader
    extra, state = checkpoint.read(saved)[2], json.loads((path := Path(saved, "trainer_state.json")).read_text())
    for before, step in ((0, 100), (100, 1000), (1000, 10_000)):
        loader.skip(step - before)
        loader.save(saved, extra=extra)
        path.write_text(json.dumps({**state, "global_step": step}))
        ours, stock = (one_step(kind, str(saved), save_strategy="no")[0] for kind in (ResumableTrainer, Trainer))
        yield {"step": step, "ours s": ours, "stock Trainer s": stock, "times as fast": stock / ours}
        shutil.rmtree(folder / f"checkpoint-{step + 1}", ignore_errors=True)
