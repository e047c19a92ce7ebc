"""Save the fixtures of the present state format: `python -m tests.compat.write`, once, when the format is final."""

import json
import shutil
import tempfile
from itertools import islice
from pathlib import Path

from resumable_streams.state.schema import VERSION
from tests.compat import cases
from tests.compat.cases import MOST_ROWS, outline
from tests.support.training import finished, rows_by_step, shuffled, train


def saved_stream(case):
    stream = case.make()
    if case.before:
        first = case.before()
        list(islice(first, case.stop))
        stream.load_state_dict(first.state_dict(), allow=case.allow)
    rows = iter(stream)
    list(islice(rows, case.later if case.before else case.stop))
    saved = {"state": stream.state_dict(), "rows": outline(list(islice(rows, MOST_ROWS)))}
    stream.set_epoch(1)
    return saved | {"next epoch": outline(list(islice(stream, 30)))}


def write_json(path, value):
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def main():
    target = cases.CORPUS.parent / f"v{VERSION}"
    target.mkdir()
    # A state records where its files were, so they are read from a copy under a neutral path.
    cases.CORPUS = Path(shutil.copytree(cases.CORPUS, Path(tempfile.gettempdir(), "corpus"), dirs_exist_ok=True))
    write_json(target / "streams.json", {name: saved_stream(case) for name, case in cases.STREAMS.items()})

    with cases.our_loader(workers=2) as loader:
        list(islice(loader, 7))
        loader.save(target / "loader", extra={"step": 7})
        write_json(target / "loader" / "batches.json", outline(list(loader)))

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
