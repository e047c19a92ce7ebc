"""What the training examples share: arguments, a byte-level stream and a tiny model."""

import argparse
import os
from pathlib import Path

import torch
from datasets import load_dataset

import resumable_streams as rs


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("files", help='JSONL files with a "text" column, as a pattern')
    parser.add_argument("out", type=Path, help="for checkpoints; run again to resume")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--global-batch", type=int, default=12)
    options = parser.parse_args()
    options.accumulation = rs.accumulation_steps(options.global_batch, 2, int(os.environ.get("WORLD_SIZE", 1)))
    return options


def make_stream(files):
    dataset = load_dataset("json", data_files=files, split="train", streaming=True)
    dataset = dataset.shuffle(seed=0, buffer_size=1000).map(lambda row: {"input_ids": list(row["text"].encode())})
    # Enough lanes for the most ranks times workers that this run will ever have.
    return rs.resumable(dataset, lanes=12).pack(32)


class Bigrams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.logits = torch.nn.Embedding(256, 256)

    def forward(self, input_ids, labels):
        show(input_ids)
        return {
            "loss": torch.nn.functional.cross_entropy(
                self.logits(input_ids[:, :-1]).flatten(0, 1), labels[:, 1:].flatten()
            )
        }


def show(input_ids):
    """With ROW_LOG set, append each row that is trained on to that file, to compare runs by."""
    if path := os.environ.get("ROW_LOG"):
        with open(path, "a") as file:
            file.write("".join(f"{bytes(row)}\n" for row in input_ids.tolist()))
