"""Training jobs of real rank processes, which record the rows of each optimizer step and can be killed."""

import json
import os
import signal
import warnings
from pathlib import Path

import torch.distributed as dist

from tests.support.ranks import on_ranks


def as_launched(rank, ranks):
    """The variables of torchrun. One rank runs without a process group, as under plain `python`."""
    if ranks == 1:
        dist.destroy_process_group()
    else:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")


class Record:
    def __init__(self, path, kill_at):
        self.path, self.kill_at, self.batches = path, kill_at, 0

    def __call__(self, step, ids):
        """Notes a batch of `step`. The job dies instead at its batch number `kill_at`, counted from 1."""
        self.batches += 1
        if self.batches == self.kill_at:
            if dist.is_initialized():
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        with open(self.path, "a") as file:
            print(json.dumps([step, ids]), file=file)


def job(folder, ranks, function, kill_at=None):
    """Runs `function(record)` on each rank. Gives ({step: its sorted ids}, rank 0's (result or error, warnings))."""
    Path(folder).mkdir(parents=True, exist_ok=True)

    def run(rank):
        as_launched(rank, ranks)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = function(Record(Path(folder, f"rows-{rank}"), kill_at))
        return result, [str(each.message) for each in caught if each.category.__name__ == "ResumableWarning"]

    results, steps = on_ranks(ranks, run), {}
    for path in Path(folder).glob("rows-*"):
        for step, ids in map(json.loads, path.read_text().splitlines()):
            steps[step] = sorted([*steps.get(step, ()), *ids])
        path.unlink()
    return steps, results[0]


def whole(outcome):
    """The steps of a job that must have ended well."""
    steps, result = outcome
    assert isinstance(result, tuple), getattr(result, "trace", "a rank died")
    return steps


def from_step(steps, first):
    return {step: ids for step, ids in steps.items() if step >= first}
