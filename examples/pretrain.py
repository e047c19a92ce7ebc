"""A pretraining recipe in tokens, from a preview to an audit. docs/pretraining.md walks through it.

    python examples/pretrain_data.py data
    python examples/pretrain.py data out --phase preview
    torchrun --nproc-per-node 2 examples/pretrain.py data out --phase main

`data` has folders of JSONL files: web, code and math with a "text" column, and chat with "messages". Run a phase again
after a kill, on any number of ranks, and it goes on from its last checkpoint.
"""

import argparse
import json
import os
from pathlib import Path

import torch
from datasets import load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainerCallback, TrainingArguments, set_seed

import resumable_streams as rs
from resumable_streams.trainer import ResumableTrainer

TOKENS_A_STEP = 3072
HELD_OUT = 20  # documents of web
MAIN = {"web": 0.7, "code": 0.2, "math": 0.1}
ANNEALED = {"web": 0.3, "code": 0.2, "math": 0.2, "chat": 0.3}
ENDS_AT = {"main": 0.6, "anneal": 0.8, "long": 1.0}  # of the planned steps
CONTEXT = {"main": 128, "anneal": 128, "long": 256}
ALLOW = {"main": {"lanes"}, "anneal": {"lanes", "files"}, "long": {"lanes", "pipeline"}}


def read(folder):
    return rs.resumable(load_dataset("json", data_files=f"{folder}/*.jsonl", split="train", streaming=True))


def packed(stream, phase, **options):
    return stream.pack(CONTEXT[phase], strategy="best_fit", position_ids=True, **options)


def recipe(options, phase, tokenizer):
    """The training stream, and the hold-out."""
    tokens, points = options.steps * TOKENS_A_STEP, {0: MAIN}
    if phase != "main":  # the past stays as it was
        points |= {ENDS_AT["main"] * tokens: MAIN, ENDS_AT["anneal"] * tokens: ANNEALED}
    schedule = rs.Schedule(points, ramp=True)
    web, held_out = read(options.data / "web").split(HELD_OUT)

    def source(name):
        stream = (web if name == "web" else read(options.data / name)).shuffle(seed=0, buffer_size=10_000)
        return stream.tokenize_chat(tokenizer) if name == "chat" else stream.tokenize(tokenizer)

    mixed = rs.mix({name: source(name) for name in schedule.names}, schedule, by="tokens", max_epochs={"math": 3.5})
    stream = packed(mixed, phase, source_ids=True).exclude(excluded(options))
    return stream, packed(held_out.tokenize(tokenizer), phase)


def excluded(options):
    path = options.out / "excluded.json"
    return json.loads(path.read_text()) if path.exists() else []


def adapted(log):
    """A source gets more weight while its loss is above the mean. All ranks have the same losses by source."""
    losses = {name: log[f"loss/{name}"] for name in MAIN if f"loss/{name}" in log}
    mean = sum(losses.values()) / len(losses)
    return {name: weight * losses.get(name, mean) / mean for name, weight in MAIN.items()}


class AdaptWeights(TrainerCallback):
    def on_log(self, args, state, control, logs, train_dataloader, **kwargs):
        if "loss" in logs:
            train_dataloader.set_weights(adapted(logs))


def checkpoints(options):
    """By their steps, in order."""
    return dict(sorted((int(path.name.partition("-")[2]), path) for path in options.out.glob("checkpoint-*")))


def phase_at(options, step):
    return next(phase for phase, end in ENDS_AT.items() if step <= round(end * options.steps))


def preview(options, tokenizer):
    found = recipe(options, "anneal", tokenizer)[0].preview(tokens=options.steps * TOKENS_A_STEP)
    found.save(options.out / "preview.html")
    print(found)


def train(options, tokenizer):
    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    rows_a_step, ranks = TOKENS_A_STEP // CONTEXT[options.phase], int(os.environ.get("WORLD_SIZE", 1))
    arguments = TrainingArguments(
        options.out,
        max_steps=round(ENDS_AT[options.phase] * options.steps),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=rs.accumulation_steps(rows_a_step, 2, ranks),
        lr_scheduler_type="constant",
        save_steps=options.save_every,
        logging_steps=options.save_every,
        eval_strategy="steps",
        prediction_loss_only=True,
        dataloader_num_workers=1,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    stream, held_out = recipe(options, options.phase, tokenizer)
    trainer = ResumableTrainer(
        model,
        arguments,
        train_dataset=stream,
        eval_dataset=held_out,
        callbacks=[AdaptWeights()] if options.phase == "main" else [],
        allow=ALLOW[options.phase],
        change_global_batch=options.phase == "long",  # half the rows, of twice the length
    )
    trainer.train(str(checkpoints(options)[options.step]) if options.step else bool(checkpoints(options)))


def exclude(options, tokenizer):
    """Add the documents of a step to the list. The weights are set only at checkpoints, so none were in between."""
    saved, folder = max(each for each in checkpoints(options).items() if each[0] < options.step)
    documents = recipe(options, phase_at(options, saved), tokenizer)[0].documents(folder, step=options.step, weights={})
    for document in documents:
        print(f"{document.source}: {str(document.row)[:100]}")
    (options.out / "excluded.json").write_text(json.dumps([*excluded(options), *(each.origin for each in documents)]))
    print(f"To go on without these {len(documents)} documents: --phase {phase_at(options, saved)} --step {saved}")


def audit(options, tokenizer):
    step, folder = max(checkpoints(options).items())
    stream, _ = recipe(options, phase_at(options, step), tokenizer)
    for name in stream.source_names:
        seen = [options.find in json.dumps(row, ensure_ascii=False) for row in stream.seen(folder, source=name)]
        unseen = sum(1 for _ in stream.unseen(folder, source=name))
        print(f"{name}: {len(seen):,} documents seen, {sum(seen):,} of them with {options.find!r}; {unseen:,} unseen")


def main():
    phases = {"preview": preview, **dict.fromkeys(ENDS_AT, train), "exclude": exclude, "audit": audit}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="for checkpoints")
    parser.add_argument("--phase", choices=phases, default="main")
    parser.add_argument("--step", type=int, help="the step to exclude, or the checkpoint to go back to")
    parser.add_argument("--find", default="standard deviation", help="the text that the audit looks for")
    parser.add_argument("--steps", type=int, default=100, help="of all training phases together")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    if options.phase == "exclude" and (options.step or 0) <= min(checkpoints(options), default=options.steps):
        parser.error("--phase exclude needs a --step that comes after a checkpoint")
    phases[options.phase](options, AutoTokenizer.from_pretrained(options.tokenizer))


if __name__ == "__main__":
    main()
