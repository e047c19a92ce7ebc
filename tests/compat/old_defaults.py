"""Runs that began under the token defaults of format 2. Like those of `cases`, they never change.

fixtures/v2/defaults.json is what `python -m tests.compat.old_defaults` wrote with the package of commit 9e57db3.
"""

import json
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import resumable_streams as rs
from tests.compat import cases
from tests.support.models import EOS, PAD, byte_tokenizer, tiny_model, transformers

STOP, ROWS = 5, 60


def texts(pattern="plain/*", lanes=2):
    return rs.resumable(cases.files(pattern), lanes=lanes).shuffle(seed=5, buffer_size=8)


def with_ends(row):
    return {"text": f"<s>{row['text']}</s>" if row["id"] % 2 else row["text"]}


def blank_lines(row):
    return {"text": row["text"][:15] if row["id"] % 8 == 0 else ""}


def masked(row):
    """Token 7 is a prompt's, 8 an answer's, and 9 padding."""
    prompt, answer, padding = 1 + row["id"] % 23, 2 + row["id"] % 3, row["id"] % 4
    return {
        "input_ids": [7] * prompt + [8] * answer + [9] * padding,
        "completion_mask": [0] * prompt + [1] * (answer + padding),
        "attention_mask": [1] * (prompt + answer) + [0] * padding,
        "token_type_ids": [0] * (prompt + answer + padding),
    }


def two_sources():
    sources = {
        "plain": texts().tokenize(byte_tokenizer()),
        "third": texts("third/*").tokenize(byte_tokenizer(), add_special_tokens=True),
    }
    return rs.mix(sources, {"plain": 2, "third": 1}, by="tokens", max_epochs=1)


STREAMS = {
    "tokenize": lambda: texts().tokenize(byte_tokenizer()).select_columns("input_ids"),
    "pack": lambda: texts().tokenize(byte_tokenizer()).pack(48),
    "pack with an end token": lambda: texts().tokenize(byte_tokenizer()).pack(48, eos_token_id=EOS, labels=True),
    "best fit": lambda: texts().tokenize(byte_tokenizer(pad_token="</s>")).pack(48, strategy="best_fit", window=4),
    "special tokens twice": lambda: (
        texts()
        .map(with_ends)
        .tokenize(byte_tokenizer(), add_special_tokens=True)
        .pack(48, eos_token_id=EOS, pad_token_id=PAD)
    ),
    "rows without a loss": lambda: (
        texts()
        .map(blank_lines)
        .tokenize(byte_tokenizer())
        .pack(4, eos_token_id=EOS, labels=True, strategy="best_fit", window=8)
    ),
    "masks": lambda: texts().map(masked).pack(12, labels=True),
    "masks without labels": lambda: texts().map(masked).pack(12, strategy="best_fit", window=4),
    "mix": lambda: two_sources().pack(48, labels=True, position_ids=True),
}


def arguments(folder, kind=transformers.TrainingArguments, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False}
    return kind(str(folder), per_device_train_batch_size=2, save_steps=2, **quiet | options)


def stock_collator(folder, steps):
    """With a hold-out, and a model that cannot keep documents apart."""
    from resumable_streams.trainer import ResumableTrainer

    tokenizer = byte_tokenizer()
    train, held_out = (
        stream.tokenize(tokenizer).pack(48, strategy="best_fit", position_ids=True)
        for stream in (texts(), texts("third/*", lanes=None))
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return ResumableTrainer(tiny_model("bloom"), arguments(folder, max_steps=steps), collator, train, held_out)


def as_prompt(row):
    return {"prompt": "QQQ", "completion": row["text"]}


def trl_mix(folder, steps):
    from trl import SFTConfig

    from resumable_streams.trl import ResumableSFTTrainer

    sources = {"web": texts(), "tasks": texts("third/*").map(as_prompt, remove_columns="text")}
    config = arguments(folder, SFTConfig, max_steps=steps, max_length=48, packing=True, completion_only_loss=True)
    stream = rs.mix(sources, {"web": 4, "tasks": 1})
    return ResumableSFTTrainer(tiny_model(), config, train_dataset=stream, processing_class=byte_tokenizer())


TRAINERS = {"stock collator": stock_collator, "trl mix": trl_mix}


def batches_in(trainer, **options):
    """Trains, and gives each step's batch."""
    batches, step = [], trainer.training_step

    def record(model, inputs, *rest):
        batches.append(dict(inputs))
        return step(model, inputs, *rest)

    trainer.training_step = record
    trainer.train(**options)
    return batches


def tokens_of(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def saved_stream(make):
    rows = iter(stream := make())
    list(islice(rows, STOP))
    saved = {"state": stream.state_dict(), "rows": cases.outline(list(islice(rows, ROWS)))}
    stream.set_epoch(1)
    return saved | {"next epoch": cases.outline(list(islice(stream, 10)))}


def saved_trainer(make):
    with tempfile.TemporaryDirectory() as folder:
        steps = tokens_of(batches_in(trainer := make(folder, 6)))
        saved = {"checkpoint": json.loads(Path(folder, "checkpoint-2", "data_state.json").read_text())}
        held_out = tokens_of(trainer.get_eval_dataloader()) if trainer.eval_dataset else []
    return saved | {"steps": steps[2:], "held out": held_out}


def main():
    target = cases.CORPUS.parent / "v2" / "defaults.json"
    cases.CORPUS = Path(shutil.copytree(cases.CORPUS, Path(tempfile.gettempdir(), "corpus"), dirs_exist_ok=True))
    saved = {name: saved_stream(make) for name, make in STREAMS.items()}
    saved |= {name: saved_trainer(make) for name, make in TRAINERS.items()}
    with target.open("x") as file:
        file.write(json.dumps(saved, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
