"""Loading the items of map-style data. Seeding the global generators for each costs far more than most items do."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..core.block import Row
from ..core.row_size import size_of
from ..ledger.origins import Address
from ..randomness import noting_draws, seeded
from .fetching import Fetcher

_CONTAINERS = (list, tuple, range, np.ndarray, torch.Tensor)
_MOST_ITEMS = 4096
_MOST_ITEMS_OF_A_CLASS = 256  # its items may be slow, and a step waits for all of a block
_MOST_BYTES = 4 << 20
_OBJECT_BYTES = 1 << 20  # for a value that does not tell its size, such as a decoder of video


class ItemLoader:
    """Loads a few items at a time: one at first, so that a resume loads only what it uses, and then more.

    They are loaded together until one draws a random number. From that one on, each has a seed of its own. So an item's
    numbers never depend on which others were loaded with it.
    """

    def __init__(self, dataset: Any, key_of: Callable[[int], int], mersenne: bool, *, plain: bool, draws: bool) -> None:
        """`plain` is for a table that gives many rows in one call. `draws` gives each item its seed from the start."""
        if type(dataset) is np.memmap:  # the same memory, without a subclass that takes ten times as long to index
            dataset = np.asarray(dataset)
        self._dataset, self._key_of, self._mersenne, self._plain, self._draws = dataset, key_of, mersenne, plain, draws
        self.count = 1
        """How many items to ask for next."""
        self._loaded, self._most = 0, _MOST_ITEMS if plain or type(dataset) in _CONTAINERS else _MOST_ITEMS_OF_A_CLASS

    def load(self, indices: Sequence[int]) -> list[Row]:
        """The items, or at least the first. One that fails raises only when it is the first."""
        items: list[Row] = self._dataset.__getitems__(indices) if self._plain else self._of_user(indices)
        self._loaded += len(items)
        self.count = max(1, min(self._loaded // 4, self._most, _MOST_BYTES // (1 + bytes_in(items[0]))))
        return items

    def _of_user(self, indices: Sequence[int]) -> list[Row]:
        if len(indices) > 1 and not self._draws:
            items: list[Row] = []
            # The rows before one that fails come first, and then it is tried again.
            with noting_draws() as draws, seeded(self._key_of(-1), self._mersenne), suppress(Exception):
                for item in map(self._dataset.__getitem__, indices):
                    items.append(item.copy() if type(item) is dict else item)
            self._draws = draws.seen
            if items and not self._draws:
                return items
        with seeded(self._key_of(indices[0]), self._mersenne):
            item = self._dataset[indices[0]]
        return [item.copy() if type(item) is dict else item]  # later stages may change it, and it may be stored


class ItemFetcher(Fetcher):
    files = ("",)

    def __init__(self, dataset: Any, items: int) -> None:
        self._dataset, self._items = dataset, items

    def rows(self, file: str, addresses: Iterable[Address]) -> Iterator[tuple[Address, Row]]:
        for address in addresses:
            if address.batch is None and address.offset < self._items:
                with seeded(address.offset, mersenne=True):  # the training's own generators must not move
                    item = self._dataset[address.offset]
                yield address, item

    def offsets(self, file: str, addresses: Sequence[Address]) -> list[int | None]:
        return [each.offset if each.batch is None and each.offset < self._items else None for each in addresses]

    def lacks(self, address: Address) -> str:
        return f"the map-style data has {self._items:,} items"


def bytes_in(item: Row) -> int:
    return size_of(item, unknown=_OBJECT_BYTES)
