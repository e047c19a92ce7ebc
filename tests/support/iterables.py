"""Iterables with a state of their own."""

import random

from torch.utils.data import IterableDataset, get_worker_info

made = []


class Counting(IterableDataset):
    """Written as torchdata's tutorial advises, with a part of the rows for each worker."""

    def __init__(self, rows, ballast=0):
        self.rows, self.next, self.ballast, self.epoch = rows, 0, "x" * ballast, 0

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        worker = get_worker_info()
        rows = self.rows[worker.id :: worker.num_workers] if worker else self.rows
        while self.next < len(rows):
            self.next += 1
            made.append(row := rows[self.next - 1])
            yield {"id": row, "noise": random.random(), "epoch": self.epoch}
        self.next = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"next": self.next, "ballast": self.ballast}

    def load_state_dict(self, state):
        self.next = state["next"]


class Sharded(Counting):
    num_shards = 4

    def shard(self, num_shards, index):
        return Counting(self.rows[index::num_shards])
