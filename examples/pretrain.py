"""A pretraining recipe in tokens, in three phases. docs/pretraining.md walks through it.

    torchrun --nproc-per-node 2 examples/pretrain.py data out --phase main

`data` has folders of JSONL files: web, code and math with a "text" column, and chat with "messages". Run a phase again
after a kill, on any number of ranks, and it goes on from its last checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
from datasets import load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed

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


def mixture(options, web, tokenizer):
    tokens, points = options.steps * TOKENS_A_STEP, {0: MAIN}
    if options.phase != "main":  # the past stays as it was
        points |= {ENDS_AT["main"] * tokens: MAIN, ENDS_AT["anneal"] * tokens: ANNEALED}
    schedule = rs.Schedule(points, ramp=True)

    def source(name):
        stream = (web if name == "web" else read(options.data / name)).shuffle(seed=0, buffer_size=10_000)
        return stream.tokenize_chat(tokenizer) if name == "chat" else stream.tokenize(tokenizer)

    return rs.mix({name: source(name) for name in schedule.names}, schedule, by="tokens", max_epochs={"math": 4})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="for checkpoints")
    parser.add_argument("--phase", choices=ENDS_AT, default="main")
    parser.add_argument("--steps", type=int, default=100, help="of all three phases together")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    packing = {"length": CONTEXT[options.phase], "strategy": "best_fit", "position_ids": True}
    rows_a_step, ranks = TOKENS_A_STEP // packing["length"], int(os.environ.get("WORLD_SIZE", 1))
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
    web, held_out = read(options.data / "web").split(HELD_OUT)
    trainer = ResumableTrainer(
        model,
        arguments,
        train_dataset=mixture(options, web, tokenizer).pack(**packing),
        eval_dataset=held_out.tokenize(tokenizer).pack(**packing),
        allow=ALLOW[options.phase],
        change_global_batch=options.phase == "long",  # half the rows, of twice the length
    )
    trainer.train(resume_from_checkpoint=any(options.out.glob("checkpoint-*")))


if __name__ == "__main__":
    main()
