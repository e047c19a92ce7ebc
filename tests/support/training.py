"""A tiny GPT-2 under Trainer, in real processes, that records what its forward call is given."""

import json
import os
import signal
import time
import warnings
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

from resumable_streams.trainer import ResumableTrainer
from tests.support.data import load
from tests.support.ranks import on_ranks

VOCABULARY = 512


def tiny_gpt2(vocabulary=VOCABULARY):
    set_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 64}
    return GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary, bos_token_id=0, eos_token_id=0, **sizes))


def tokenize(row):
    """The first token is the row's id."""
    return {"input_ids": [(row["id"] + 7 * k) % VOCABULARY for k in range(4 + row["id"] % 5)]}


def masking_collator(rows):
    """Pads to the longest row, and masks labels at random."""
    assert list(rows[0]) == ["input_ids"]
    width = max(len(row["input_ids"]) for row in rows)
    tokens = torch.tensor([[*row["input_ids"], *[0] * (width - len(row["input_ids"]))] for row in rows])
    masked = torch.rand(tokens.shape) < 0.3
    masked[:, :2] = False
    return {"input_ids": tokens, "labels": tokens.masked_fill(masked, -100)}


class Recorder(TrainerCallback):
    """Appends a line for each forward call, so that a killed process leaves its record."""

    def __init__(self, path, stop):
        self.path, self.stop, self.step = path, stop or (None, None, None), 0

    def watch(self, model):
        def record(module, args, kwargs, output):
            if module.training:
                entry = {
                    "step": self.step,
                    "ids": kwargs["input_ids"].tolist(),
                    "loss": output.loss is not None and output.loss.item(),
                }
                with open(self.path, "a") as file:
                    print(json.dumps(entry), file=file)

        model.register_forward_hook(record, with_kwargs=True)

    def on_step_begin(self, args, state, control, **kwargs):
        self.step = state.global_step + 1

    def on_substep_end(self, args, state, control, **kwargs):
        self._maybe_stop("inside")

    def on_step_end(self, args, state, control, **kwargs):
        self._maybe_stop("after")

    def _maybe_stop(self, moment):
        how, when, step = self.stop
        if (when, step) == (moment, self.step):
            self.stop = (None, None, None)
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            os.killpg(0, how)
            time.sleep(0.3)  # for Trainer's SIGTERM timer


def train(
    folder, make_dataset, *, ranks=1, resume=None, stop=None, stock=False, options=None, make_trainer=None, **arguments
):
    """Runs on `ranks` processes. Gives ({step: its forward calls on all ranks}, each rank's result or error)."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob("calls-*"):
        path.unlink()

    def run(rank):
        os.setpgid(0, 0)  # a scheduler signals the workers too
        if ranks == 1 and "deepspeed" not in arguments:
            torch.distributed.destroy_process_group()
        else:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        defaults = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "learning_rate": 0.01}
        defaults |= {"per_device_train_batch_size": 2, "save_steps": 2, "max_steps": 8, "output_dir": str(folder)}
        if make_trainer:
            trainer = make_trainer(make_dataset(), defaults | arguments)
        else:
            trainer = (Trainer if stock else ResumableTrainer)(
                model=tiny_gpt2(),
                args=TrainingArguments(**defaults | arguments),
                train_dataset=make_dataset(),
                eval_dataset=[tokenize({"id": i}) for i in range(4)],
                data_collator=masking_collator,
                **(options or {}),
            )
        recorder = Recorder(folder / f"calls-{rank}", stop)
        recorder.watch(trainer.model)
        trainer.add_callback(recorder)
        for callback in trainer.callback_handler.callbacks:
            if getattr(callback, "jit_manager", None):
                callback.jit_manager.kill_wait = 0
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train(resume_from_checkpoint=resume)
        weights = {name: value.tolist() for name, value in trainer.model.state_dict().items()}
        return {
            "weights": weights,
            "logs": trainer.state.log_history,
            "warnings": [str(each.message) for each in caught],
        }

    results, steps = on_ranks(ranks, run, timeout=280), {}
    for path in sorted(folder.glob("calls-*")):
        for entry in map(json.loads, path.read_text().splitlines()):
            steps.setdefault(entry.pop("step"), []).append(entry)
    return steps, results


def finished(outcome):
    steps, results = outcome
    for result in results:
        assert isinstance(result, dict), getattr(result, "trace", "a rank died")
    return steps, results[0]


def rows_by_step(steps):
    return {step: sorted(row[0] for call in calls for row in call["ids"]) for step, calls in steps.items()}


def shuffled(files):
    return lambda: load(files).shuffle(seed=0, buffer_size=10).map(tokenize)


KILL, TERM = signal.SIGKILL, signal.SIGTERM
