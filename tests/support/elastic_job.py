"""A plain DDP loop for torchrun that meets each of `FAULTS` once. Its model counts the rows that it is trained on."""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from datasets import load_dataset
from torch.nn.parallel import DistributedDataParallel

import resumable_streams as rs

SIZES = [700, 130, 410, 55, 905, 200]
ROWS, GLOBAL_BATCH, MICRO_BATCH, SAVE_EVERY = sum(SIZES), 24, 3, 10
TIMEOUT = 60  # seconds for which the ranks wait for a node that has gone silent

# Each is (moment, step, rank). Ranks 0 and 1 are on the first node, and 2 and 3 on the second.
FAULTS = [
    ("before the first batch", 0, 3),
    ("in a step", 14, 1),
    ("in a save", 30, 0),  # the writer, between writing the state and renaming it
    ("in a save", 40, 2),  # another rank at that moment, so the save is whole although it fails
    ("before the first batch", 40, 0),
    ("the node leaves", 57, 2),
]


def make_stream(folder):
    """4 ranks do not divide the 6 lanes, so rows cross between the nodes."""
    dataset = load_dataset("json", data_files=f"{folder}/data/*.jsonl", split="train", streaming=True)
    return rs.resumable(dataset.shuffle(seed=0, buffer_size=50), lanes=6)


class Faults:
    """The next fault of the job. A file says that it has happened."""

    def __init__(self, folder):
        done = len(list(folder.glob("fault-*")))
        self.file, self.fault = folder / f"fault-{done}", FAULTS[done] if done < len(FAULTS) else None
        self.processes = [None] * dist.get_world_size()
        dist.all_gather_object(self.processes, os.getpid())  # the nodes share their process numbers

    def strike(self, moment, step, rank):
        if self.fault == (moment, step, rank):
            self.file.touch()
            if moment == "the node leaves":
                time.sleep(TIMEOUT)  # the test sees the file, and cuts the power
            os.kill(self.processes[rank], signal.SIGKILL)

    def on_audit_event(self, event, arguments):
        if event == "os.rename" and (target := Path(arguments[1])).name == "data_state.json":
            for rank in range(len(self.processes)):
                self.strike("in a save", int(target.parent.name.removeprefix("step-")), rank)


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=TIMEOUT))
    rank, world_size, faults = dist.get_rank(), dist.get_world_size(), Faults(folder)
    sys.addaudithook(faults.on_audit_event)
    model = DistributedDataParallel(torch.nn.Embedding.from_pretrained(torch.zeros(ROWS, 1), freeze=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    accumulation = rs.accumulation_steps(GLOBAL_BATCH, MICRO_BATCH, world_size)
    dist.broadcast_object_list(attempt := [time.time_ns()])

    def log(**entry):
        with open(folder / f"log-{attempt[0]}-{rank}", "a") as file:
            print(json.dumps({"attempt": attempt[0], **entry}), file=file)

    with rs.ResumableLoader(make_stream(folder), MICRO_BATCH, num_workers=1, timeout=TIMEOUT) as loader:
        step = 0
        if saved := sorted(folder.glob("step-*/data_state.json")):
            step = loader.load(saved[-1].parent)["step"]
            model.load_state_dict(torch.load(saved[-1].with_name("model.pt")))
        log(start=step, world_size=world_size)
        faults.strike("before the first batch", step, rank)

        for micro_step, batch in enumerate(loader, 1):
            log(step=step + 1, ids=batch["id"].tolist())
            (-model(batch["id"]).sum() * world_size).backward()  # a step adds 1 to the weight of each of its rows
            faults.strike("in a step", step + 1, rank)
            faults.strike("the node leaves", step + 1, rank)
            if micro_step % accumulation:
                continue
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % SAVE_EVERY == 0:
                checkpoint = folder / f"step-{step:04d}"
                if rank == 0:
                    checkpoint.mkdir(exist_ok=True)
                    torch.save(model.state_dict(), checkpoint / "model.pt")
                loader.save(checkpoint, extra={"step": step})
    if rank == 0:
        (folder / "counts").write_text(json.dumps(model.module.weight.flatten().tolist()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
