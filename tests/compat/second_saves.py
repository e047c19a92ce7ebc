"""States that 9e57db3 saved after it had loaded one: of a format-1 run, or at once after a change.

`python -m tests.compat.second_saves`, with the package of that commit, wrote their fixture.
"""

import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from resumable_streams.state.schema import VERSION
from tests.compat import cases

FIXTURES = cases.CORPUS.parent
ROWS = 60


class SecondSave(NamedTuple):
    make: Callable
    first_state: Callable
    allow: tuple[str, ...] = ()
    later: int = 0
    """The rows between the load and the save."""
    since: str = "4.0"


def saved(file):
    return json.loads((FIXTURES / file).read_text())


def saved_state(file, name):
    return saved(file)[name]["state"]


def state_before_the_change(case):
    stream = case.before()
    list(islice(stream, case.stop))
    return stream.state_dict()


def on_7_lanes(make):
    stream = make()
    stream.run.lanes = 7  # the cases fix theirs, and never change
    return stream


def shuffled_again(make):
    return make().shuffle(seed=9, buffer_size=3)


CHANGED_AFTER_FORMAT_1 = [
    "files added",
    "files changed under a shuffle",
    "weights under a shuffle",
    "laps of a mix",
    "take and skip",
    "zstd frames",
    "skipped csv rows",
    "map-style",
]


def second_saves():
    for name, fixture in saved("v1/streams.json").items():
        case, first = cases.STREAMS[name], partial(saved_state, "v1/streams.json", name)
        later = min(3, len(fixture["rows"]))
        yield f"format 1: {name}", SecondSave(case.make, first, later=later, since=case.since)
        if name in CHANGED_AFTER_FORMAT_1:
            yield f"format 1, other lanes: {name}", SecondSave(partial(on_7_lanes, case.make), first, ("lanes",))
            edited = partial(shuffled_again, case.make)
            yield f"format 1, other pipeline: {name}", SecondSave(edited, first, ("pipeline",), later=3)
    for name, case in cases.STREAMS.items():
        if case.before:
            yield f"at once: {name}", SecondSave(case.make, partial(state_before_the_change, case), case.allow)
    for name, change in cases.CHANGES.items():
        first = partial(saved_state, "v2/changes.json", name)
        yield f"at once, changed: {name}", SecondSave(change.make, first, change.allow)


SECOND_SAVES = dict(second_saves())


def save_again(case):
    stream = case.make()
    stream.load_state_dict(case.first_state(), allow=case.allow)
    rows = iter(stream)
    list(islice(rows, case.later))
    result = {"state": stream.state_dict(), "rows": cases.outline(list(islice(rows, ROWS)))}
    stream.set_epoch(1)
    return result | {"next epoch": cases.outline(list(islice(stream, 10)))}


def main():
    assert VERSION == 2, "this needs the package of 9e57db3"
    cases.CORPUS = Path(shutil.copytree(cases.CORPUS, Path(tempfile.gettempdir(), "corpus"), dirs_exist_ok=True))
    results = {name: save_again(case) for name, case in SECOND_SAVES.items()}
    with (FIXTURES / "v2" / "second_saves.json").open("x") as file:
        file.write(json.dumps(results, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
