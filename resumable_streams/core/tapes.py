"""The blocks that the sources of a mix have given, for as long as the model may not have had their rows.

A loader reads ahead, so new weights make it mix those rows again. From a tape that fetches and tokenizes nothing.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ..ledger.origins import is_one_row

if TYPE_CHECKING:
    from .block import Block

Pass = tuple[int, int]
"""A source's index in the mix, and a lap."""


class _Tape:
    def __init__(self, blocks: "Iterator[Block]", first: int, *, may_divide: bool) -> None:
        self._blocks, self._may_divide = blocks, may_divide
        self._held: deque[Block] | None = deque()
        """None once a row was a part of something, since its origin counts how much of that has gone."""
        self._first = self._stop = first
        self._error: BaseException | None = None

    def has(self, row: int) -> bool:
        return self._held is not None and self._first <= row <= self._stop

    def blocks_from(self, row: int) -> "Iterator[Block]":
        ahead: deque[Block] = deque()
        stop = self._stop
        for block in reversed(self._held or ()):
            if stop <= row:
                break
            stop -= len(block.rows)
            ahead.appendleft(block.slice(row - stop, len(block.rows)) if stop < row else block)
        while ahead:
            yield ahead.popleft()
        yield from iter(self._next, None)

    def _next(self) -> "Block | None":
        if self._error:  # a generator that has raised would next seem to have ended
            raise self._error
        try:
            block = next(self._blocks, None)
        except BaseException as error:
            self._error = error
            raise
        if block is not None and self._held is not None:
            self._held.append(block)
            self._stop += len(block.rows)
            if self._may_divide and not all(map(is_one_row, block.origins)):
                self._held = None
        return block

    def forget(self, row: int) -> None:
        while self._held and self._first + len(self._held[0].rows) <= row:
            self._first += len(self._held.popleft().rows)


class Tapes:
    """Those of one lane. A row's number counts from the start of its pass."""

    def __init__(self) -> None:
        self._tapes: dict[Pass, _Tape] = {}

    def blocks(
        self, own: Pass, row: int, open_there: "Callable[[], Iterator[Block]]", *, may_divide: bool
    ) -> "Iterator[Block]":
        """From `row` on. Only the last iterator that was asked for of a pass may be used."""
        if own not in self._tapes or not self._tapes[own].has(row):
            self._tapes[own] = _Tape(open_there(), row, may_divide=may_divide)
        return self._tapes[own].blocks_from(row)

    def forget(self, place_of: Callable[[int], tuple[int, int]]) -> None:
        """Drop what lies before the lap and the row that `place_of` gives for each source."""
        for (source, lap), tape in list(self._tapes.items()):
            reached, row = place_of(source)
            if lap < reached:
                del self._tapes[source, lap]
            elif lap == reached:
                tape.forget(row)
