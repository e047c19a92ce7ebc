"""The little that a stream shares with its copies in a loader's workers, in shared memory."""

from enum import IntEnum

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import get_worker_info

_MOST_WORKERS = 1024


class SharedIntegers:
    def __init__(self, count: int) -> None:
        self._values = torch.zeros(count, dtype=torch.int64, device="cpu").share_memory_()

    def __getitem__(self, slot: int) -> int:
        return int(self._values[slot])

    def __setitem__(self, slot: int, value: int) -> None:
        self._values[slot] = value

    def bytes_from(self, slot: int) -> npt.NDArray[np.uint8]:
        """The memory of the slots from this one on."""
        return np.frombuffer(self._values[slot:].numpy(), np.uint8)

    def __setstate__(self, fields: dict[str, torch.Tensor]) -> None:
        self._values = fields["_values"].share_memory_()  # plain pickle gives a copy that is not shared yet


class Epoch:
    """The epoch of the next pass. It follows `set_epoch` on the stream, and on the dataset that was wrapped."""

    _VALUE, _IS_NEW, _DATASETS_VALUE, _CHOICES, _FOLLOWING = range(5)

    def __init__(self, value: int, of_dataset: torch.Tensor | None) -> None:
        self.of_dataset, self._shared = of_dataset, SharedIntegers(5)
        self._shared[self._VALUE] = value
        self._shared[self._DATASETS_VALUE] = 0 if of_dataset is None else int(of_dataset)

    def get(self) -> int:
        if self.of_dataset is not None and (value := int(self.of_dataset)) != self._shared[self._DATASETS_VALUE]:
            self.request(value)
        return self._shared[self._VALUE]

    def request(self, value: int) -> None:
        self._shared[self._VALUE], self._shared[self._IS_NEW] = value, True
        self._note_choice()
        if self.of_dataset is not None:  # the later of two calls wins
            self._shared[self._DATASETS_VALUE] = int(self.of_dataset)

    def go_to_saved(self, saved: int) -> None:
        """Take a loaded state's epoch, unless a later one has been asked for and not yet begun."""
        value = self.get()
        self._shared[self._VALUE] = max(saved, value) if self._shared[self._IS_NEW] else saved
        self._note_choice()

    def _note_choice(self) -> None:
        self._shared[self._CHOICES] += 1
        self._shared[self._FOLLOWING] = 0

    @property
    def choices(self) -> int:
        """How often `set_epoch` or a load has chosen one."""
        self.get()
        return self._shared[self._CHOICES]

    def note_end(self, epoch: int) -> None:
        if epoch >= self.get():
            self._shared[self._FOLLOWING] = epoch + 1

    def upcoming(self) -> int:
        """With which a loop over epochs goes on: the one after the last that has ended, unless one was chosen since."""
        return max(self.get(), self._shared[self._FOLLOWING])

    def begin(self) -> None:
        self._shared[self._IS_NEW] = False


class LoadedIn(IntEnum):
    NOWHERE = 0
    PARENT = 1
    WORKERS = 2
    """torchdata's loader loaded each worker's state in that worker, and they have begun to give its rows."""
    READ_BY_WORKERS = 3
    """They have reached the end of that pass. The loop may not have, since they read ahead."""


class SharedStatus:
    """Where a loaded state is waiting, and who is reading."""

    _LOADED_IN, _LOADS, _LOADED_EPOCH, _BEGINNING_BYTES, _READ_IN_WORKERS, _FIRST_WORKER = range(6)
    _BEGINNING = _FIRST_WORKER + _MOST_WORKERS

    def __init__(self, room: int) -> None:
        """`room` is the most bytes of `beginning`."""
        self._shared = SharedIntegers(self._BEGINNING + room // 8 + 1)

    @property
    def loaded_in(self) -> LoadedIn:
        return LoadedIn(self._shared[self._LOADED_IN])

    @loaded_in.setter
    def loaded_in(self, value: LoadedIn) -> None:
        self._shared[self._LOADED_IN] = value

    @property
    def loads(self) -> int:
        """How many states the parent has loaded."""
        return self._shared[self._LOADS]

    @loads.setter
    def loads(self, value: int) -> None:
        self._shared[self._LOADS] = value

    @property
    def loaded_epoch(self) -> int:
        """The epoch of the loaded state that workers have read from."""
        return self._shared[self._LOADED_EPOCH]

    @loaded_epoch.setter
    def loaded_epoch(self, value: int) -> None:
        self._shared[self._LOADED_EPOCH] = value

    @property
    def beginning(self) -> bytes:
        """The `Beginning` of the last state loaded, which later workers must keep. Empty before a load."""
        return self._shared.bytes_from(self._BEGINNING)[: self._shared[self._BEGINNING_BYTES]].tobytes()

    @beginning.setter
    def beginning(self, value: bytes) -> None:
        self._shared.bytes_from(self._BEGINNING)[: len(value)] = np.frombuffer(value, np.uint8)
        self._shared[self._BEGINNING_BYTES] = len(value)

    @property
    def read_in_workers(self) -> bool:
        return bool(self._shared[self._READ_IN_WORKERS])

    @read_in_workers.setter
    def read_in_workers(self, value: bool) -> None:
        self._shared[self._READ_IN_WORKERS] = value

    def report(self, ended: bool) -> bool:
        """Note whether this worker has reached its end, and tell whether all have. Outside workers, just `ended`."""
        worker = get_worker_info()
        if worker is None:
            return ended
        # Workers that were started together have one base seed, which tells their marks from those of earlier ones.
        mark = (worker.seed - worker.id) % (1 << 62) + 1
        self._shared[self._FIRST_WORKER + worker.id] = mark if ended else 0
        return all(self._shared[self._FIRST_WORKER + other] == mark for other in range(worker.num_workers))
