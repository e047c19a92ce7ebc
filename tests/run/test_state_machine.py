"""Random calls of iter, peek, break, save, load and set_epoch, against a plain model."""

from dataclasses import dataclass
from functools import cache
from itertools import islice

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, precondition, rule

import resumable_streams as rs
from tests.support.data import ids, make_rows, through_json

ROWS = 12


def make():
    return rs.resumable(make_rows(ROWS), lanes=3).shuffle(seed=0).map(dict, batched=True, batch_size=3)


@cache
def order(epoch):
    stream = make()
    stream.set_epoch(epoch)
    return ids(stream)


@dataclass(frozen=True)
class Place:
    epoch: int
    row: int = 0
    finished: bool = False


class Machine(RuleBasedStateMachine):
    """What both models share: a loaded state waits until a pass from it ends or a later epoch begins."""

    saves = Bundle("saves")

    def __init__(self):
        super().__init__()
        self.epoch, self.epoch_is_new, self.loaded, self.place = 0, False, None, None
        self.subject, self.chosen, self.has_ended = self.make_subject(), 0, False

    def start(self):
        if self.loaded and self.epoch > self.loaded.epoch:
            self.loaded = None
        if self.loaded:
            self.chosen = self.epoch = self.loaded.epoch
        return self.loaded or Place(self.epoch)

    def check_rows(self, rows, count):
        place = Place(self.place.epoch) if self.place.finished else self.place
        expected = order(place.epoch)[place.row :][:count]
        assert ids(islice(rows, count)) == expected
        self.place = Place(place.epoch, place.row + len(expected), finished=len(expected) < count)
        if self.place.finished and place.epoch == self.epoch:
            self.loaded = None

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        self.subject.set_epoch(epoch)
        self.chosen = epoch
        self.epoch, self.epoch_is_new, self.has_ended = epoch, True, False

    @rule(target=saves)
    def save(self):
        state, place = through_json(self.subject.state_dict()), self.saved_place()
        assert (state["epoch"], state["rows"], state["finished"]) == (place.epoch, place.row, place.finished)
        return state, place

    @rule(save=saves, restarts=st.booleans())
    def load(self, save, restarts):
        if restarts:
            self.subject, self.epoch, self.epoch_is_new, self.rows = self.make_subject(), 0, False, None
        self.subject.load_state_dict(save[0])
        self.loaded, self.place, self.began = save[1], None, False
        self.chosen = self.epoch = max(self.loaded.epoch, self.chosen if self.epoch_is_new else 0)
        self.has_ended = self.loaded.finished and self.loaded.epoch == self.epoch


class StreamMachine(Machine):
    make_subject = staticmethod(make)
    rows, began = None, False

    def saved_place(self):
        return self.place or self.start()

    @rule()
    def new_iterator(self):
        self.rows = None
        self.rows, self.place, self.began = iter(self.subject), self.start(), False

    @precondition(lambda self: self.rows is not None)
    @rule(count=st.integers(1, ROWS + 1))
    def read(self, count):
        if not self.began:
            self.place = self.start() if self.place is None or self.place.epoch != self.epoch else self.place
            self.began, self.epoch_is_new = True, False
        self.check_rows(self.rows, count)
        self.rows = None if self.place.finished else self.rows

    @rule()
    def leave_the_loop(self):
        self.rows = None

    @rule()
    def peek(self):
        loop, start = self.place if self.rows is not None and self.began else None, self.start()
        if self.rows is not None and not self.began and self.place:
            return
        self.place, self.epoch_is_new = start, False
        self.check_rows(self.subject, 1)
        if loop and loop.epoch == self.place.epoch and loop.row >= self.place.row:
            self.place = loop
        elif loop:  # the loop's place counts again at its next row
            self.place = loop
            self.read(1)
        elif self.rows is not None:
            self.rows = None


class LoaderMachine(Machine):
    def make_subject(self):
        return rs.ResumableLoader(make(), collate_fn=lambda rows: rows[0])

    def saved_place(self):
        start = self.start()
        if self.place is None or self.place.epoch != self.epoch:
            self.place, self.running = None, False
        return self.place or start

    def next_place(self):
        """After the end of a pass comes the next epoch, unless one has been chosen since."""
        if self.saved_place().finished and self.has_ended:
            self.epoch, self.has_ended = self.epoch + 1, False
        return self.saved_place()

    @rule(count=st.integers(1, ROWS + 1))
    def loop_and_break(self, count):
        self.place = self.next_place()
        if not self.running or self.place.finished:
            self.running, self.epoch_is_new = True, False
        self.check_rows(self.subject, count)
        self.has_ended = self.place.finished
        assert self.subject.dataset.epoch == self.epoch + self.has_ended

    @rule()
    def peek(self):
        place = self.next_place()
        row = self.subject.peek()
        assert ids([row] if row else []) == order(place.epoch)[0 if place.finished else place.row :][:1]


TestStream, TestLoader = StreamMachine.TestCase, LoaderMachine.TestCase
TestStream.settings = TestLoader.settings = settings(
    max_examples=60, stateful_step_count=30, derandomize=True, deadline=None, database=None
)
