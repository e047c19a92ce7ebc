"""Whether the order matters to a model: one epoch of real text that is sorted by kind, with three seeds for each order.

The text is what is installed here: seven kinds, in about 48 files of 670 rows of 2.5 KB. The model predicts a byte from
the eight before it, with one hidden layer, and is given the first 128 bytes of each row. Each seed has its own first
weights, which all orders share.
"""

import json
import sysconfig
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import nn

import resumable_streams as rs
from tests.support.data import load

from . import harness

PACKAGES = Path(sysconfig.get_path("purelib"))
KINDS = {
    "1-c++": (PACKAGES / "torch" / "include", "**/*.h"),
    "2-json": (PACKAGES, "**/*.json"),
    "3-mathematics": (PACKAGES / "sympy", "**/*.py"),
    "4-models": (PACKAGES / "transformers", "**/*.py"),
    "5-prose": (PACKAGES, "*.dist-info/METADATA"),
    "6-stubs": (PACKAGES, "**/*.pyi"),
    "7-tests": (PACKAGES / "pandas" / "tests", "**/*.py"),
}
MOST_FILES, ROWS, ROW_BYTES, HELD_OUT_SHARE = 10, 670, 2500, 16
LENGTH, CONTEXT, BATCH, POINTS = 128, 8, 32, 20


def write_corpus():
    """The files, all their rows, and held-out rows from all over each kind."""
    paths, rows, held_out = [], [], []
    for kind, (folder, pattern) in KINDS.items():
        text = b"".join(path.read_bytes() for path in sorted(folder.glob(pattern))).decode("ascii", "ignore")
        own = [text[at : at + ROW_BYTES] for at in range(0, len(text) - ROW_BYTES, ROW_BYTES)]
        held_out += own[: MOST_FILES * ROWS : HELD_OUT_SHARE]
        own = [row for index, row in enumerate(own[: MOST_FILES * ROWS]) if index % HELD_OUT_SHARE]
        for number, first in enumerate(range(0, len(own), ROWS)):
            paths.append(path := harness.folder / "data" / "kinds" / kind / f"{number}.jsonl")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(json.dumps({"text": row}) + "\n" for row in own[first : first + ROWS]))
        rows += own
    return paths, rows, held_out


def loss_on(model, texts):
    heads = "".join(text[:LENGTH] for text in texts).encode()
    tokens = torch.from_numpy(np.frombuffer(heads, np.uint8).astype(np.int64)).view(-1, LENGTH)
    windows = tokens.unfold(1, CONTEXT + 1, 1).reshape(-1, CONTEXT + 1)
    return F.cross_entropy(model(windows[:, :-1]), windows[:, -1])


def trained(texts, held_out, seed):
    """The hold-out loss after each twentieth of the epoch."""
    torch.manual_seed(seed)
    layers = [nn.Embedding(128, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 128), nn.ReLU(), nn.Linear(128, 128)]
    model, steps, losses = nn.Sequential(*layers), len(texts) // BATCH, []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for step in range(1, steps + 1):
        loss_on(model, texts[(step - 1) * BATCH : step * BATCH]).backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step()
        if step * POINTS // steps > len(losses):
            with torch.no_grad():
                losses.append(float(loss_on(model, held_out)))
    return losses


def plot(curves):
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    shares = np.arange(1, POINTS + 1) / POINTS
    for name, losses in curves.items():
        axes.plot(shares, losses.mean(0), label=name)
        axes.fill_between(shares, losses.min(0), losses.max(0), alpha=0.2)
    axes.set(xlabel="share of the epoch", ylabel="hold-out loss, nats a byte", title="Mean and range of three seeds")
    axes.legend()
    figure.savefig(harness.folder / "order.png", dpi=110)


def run():
    paths, rows, held_out = write_corpus()
    stream = rs.resumable(load(paths))
    orders = {
        "whole files": lambda seed: [row["text"] for row in stream.shuffle(seed, slice_bytes=0)],
        "slices (the default)": lambda seed: [row["text"] for row in stream.shuffle(seed)],
        "a true permutation": lambda seed: [rows[i] for i in np.random.default_rng(seed).permutation(len(rows))],
    }
    curves = {
        name: np.array([trained(order(seed), held_out, seed) for seed in range(3)]) for name, order in orders.items()
    }
    plot(curves)
    worst, _, best = (losses[:, -1].mean() for losses in curves.values())
    for name, losses in curves.items():
        last = losses[:, -1]
        yield {
            "order": name,
            "hold-out loss": f"{last.mean():.3f}",
            "the seeds": ", ".join(f"{each:.3f}" for each in last),
            "of the gap closed": f"{(worst - last.mean()) / (worst - best):.0%}",
        }
