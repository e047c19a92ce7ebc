"""What a lane keeps while it builds its blocks in hand again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..errors import StateMismatchError
from ..ledger.check import LedgerCheck


class Rebuilding:
    """One for each lane. A stage is inside `with lane.rebuilding():` while it builds its first block again."""

    def __init__(self, check: LedgerCheck | None = None, *, checks_functions: bool = True) -> None:
        self.check = check
        """None once the lane has given a block."""
        self.checks_functions = checks_functions
        """False where stand-ins take the place of the user's functions."""
        self.disturbances = 0
        """For version-1 states: counts the places met where the data is no longer what the state was saved on."""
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


def other_rows(lane: int, functions: str, finding: str) -> StateMismatchError:
    """`functions` names the stages that may be the cause."""
    return StateMismatchError(
        f"{functions or 'The pipeline'} gives other rows than when this state was saved: in lane {lane}, {finding}. A "
        "function was edited, has a generator or a memory of its own, or uses the clock, uuid or the order of a set. "
        "Resume with it as it was, or pass "
        'allow={"pipeline"} to go on with the rows that are unread. For exact resumes, draw from the global generators '
        "of random, NumPy or torch."
    )
