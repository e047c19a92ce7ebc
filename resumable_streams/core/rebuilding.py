"""For version-1 states: noticing that a block which is built again on a resume holds changed data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Rebuilding:
    """One for each lane. A stage is inside `with lane.rebuilding():` while it builds its first block again."""

    def __init__(self) -> None:
        self.disturbances = 0
        """Counts the places met where the data is no longer what the state was saved on."""
        self._depth = 0
        self._waiting: list[Callable[[], None]] = []

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1
        while self._waiting and not self._depth:
            self._waiting.pop(0)()

    def when_done(self, action: Callable[[], None]) -> None:
        """Call `action` once no stage of the lane is rebuilding."""
        if self._depth:
            self._waiting.append(action)
        else:
            action()
