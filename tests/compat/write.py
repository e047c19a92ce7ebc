"""Save the fixtures of the present state format: `python -m tests.compat.write`, once, when the format is final."""

import json
import shutil
import tempfile
from contextlib import ExitStack, nullcontext
from itertools import islice
from pathlib import Path
from unittest.mock import patch

from resumable_streams import BadDataError
from resumable_streams.state.schema import VERSION
from resumable_streams.storage import chunks
from resumable_streams.storage.compression import gzip
from resumable_streams.storage.compression.zstd import decoder as zstd
from tests.compat import cases
from tests.compat.cases import MOST_ROWS, outline
from tests.support.data import ids
from tests.support.training import finished, rows_by_step, shuffled, train


def run_to_its_stop(case):
    stream = case.make()
    if case.before:
        first = case.before()
        list(islice(first, case.stop))
        stream.load_state_dict(first.state_dict(), allow=case.allow)
    rows = iter(stream)
    list(islice(rows, case.later if case.before else case.stop))
    return stream, rows


def close_restarts():
    """Checkpoints in small gzip and zstd files. Only the saving side needs this."""
    patches = ExitStack()
    patches.enter_context(patch.object(chunks, "CHUNK", 1 << 12))
    patches.enter_context(patch.object(gzip, "CHECKPOINT_EVERY", 1 << 12))
    patches.enter_context(patch.multiple(zstd, CHECKPOINT_EVERY=1 << 13, SMALL_FILE=0))
    return patches


def saved_stream(name, case):
    with close_restarts() if name in cases.WITH_WINDOWS else nullcontext():
        stream, rows = run_to_its_stop(case)
        saved = {"state": stream.state_dict(), "rows": outline(list(islice(rows, MOST_ROWS)))}
    assert name not in cases.WITH_WINDOWS or saved["state"].get("windows"), f"{name} has no window"
    stream.set_epoch(1)
    return saved | {"next epoch": outline(list(islice(stream, 30)))}


def saved_streams():
    saved = {}
    for name, case in cases.STREAMS.items():
        try:
            saved[name] = saved_stream(name, case)
        except BadDataError as error:  # only a run that began under an earlier format may read that file
            print(f"Leaving out {name!r}: {error}")
    return saved


def saved_change(change):
    first, _rows = run_to_its_stop(change.saved)
    state, stream = first.state_dict(), change.make()
    stream.load_state_dict(state, allow=change.allow)
    return {"state": state, "ids": sorted(ids(stream))}


def write_json(path, value):
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def main():
    target = cases.CORPUS.parent / f"v{VERSION}"
    target.mkdir()
    # A state records where its files were, so they are read from a copy under a neutral path.
    cases.CORPUS = Path(shutil.copytree(cases.CORPUS, Path(tempfile.gettempdir(), "corpus"), dirs_exist_ok=True))
    write_json(target / "streams.json", saved_streams())
    write_json(target / "changes.json", {name: saved_change(change) for name, change in cases.CHANGES.items()})

    with cases.our_loader(workers=2) as loader:
        list(islice(loader, 7))
        loader.save(target / "loader", extra={"step": 7})
        write_json(target / "loader" / "batches.json", outline(list(loader)))

    with close_restarts(), cases.loader_with_windows() as loader:
        list(islice(loader, 70))
        loader.save(target / "windows")
        write_json(target / "windows" / "batches.json", outline(list(loader)))

    with cases.steered_loader() as loader:  # one call has taken effect, and one is still to
        for weights in ({"plain": 5, "other": 1, "third": 1}, {"plain": 1, "other": 1, "third": 5}):
            list(islice(loader, 7))
            loader.set_weights(weights)
        loader.save(target / "weights")
        write_json(target / "weights" / "batches.json", outline(list(loader)))

    loader = cases.torchdata_loader()
    batches = iter(loader)
    list(islice(batches, 7))
    write_json(target / "torchdata.json", {"state": loader.state_dict(), "batches": outline(list(batches))})

    with tempfile.TemporaryDirectory() as folder:
        dataset = shuffled(sorted(cases.CORPUS.glob("plain/*")))
        steps, _ = finished(train(folder, dataset, ranks=2, max_steps=12, gradient_accumulation_steps=2))
        (target / "trainer").mkdir()
        shutil.copy(Path(folder, "checkpoint-4", "data_state.json"), target / "trainer")
        write_json(target / "trainer" / "steps.json", {n: rows for n, rows in rows_by_step(steps).items() if n > 4})


if __name__ == "__main__":
    main()
