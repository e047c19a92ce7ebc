"""Small corpora in the shapes of DCLM, Dolma and FineWeb, with keys and types that drift as theirs do."""

import random
from datetime import datetime

from tests.support.data import encode, text_rows


def dclm_row(rng, file):
    """Nested metadata whose keys vary by row. Later files bring keys that the first one lacks."""
    metadata = {"Content-Length": str(rng.randrange(10**5)), "WARC-Type": "response"}
    if rng.random() < 0.3:
        metadata["WARC-Truncated"] = "length"
    if file and rng.random() < 0.5:
        metadata["WARC-Identified-Payload-Type"] = "text/html"
    row = {
        "metadata": metadata,
        "url": f"https://example.org/{rng.randrange(10**9)}",
        "language_id_whole_page_fasttext": {"en": rng.random()} | ({"de": rng.random()} if file > 1 else {}),
        "previous_word_count": rng.randrange(5000),
    }
    return row | ({"bff_contained_ngram_count_before_dedupe": rng.randrange(99)} if file % 2 else {})


def dolma_row(rng, file):
    """Keys and types vary by source folder."""
    number = rng.randrange(10**6)
    return [
        {"id": f"web-{number}", "source": "web", "added": "2023-04-01T10:00:00", "metadata": {"length": number}},
        {"id": number, "source": "code", "added": "2023-04-01T10:00:00.123Z", "metadata": {"stars": [1, 2.5]}},
        {"id": f"{number:08d}", "source": "wiki", "added": None, "metadata": {"length": 0.5}, "version": "v0"},
        {"id": None, "source": "books", "added": "unknown", "metadata": "none", "attributes": {"tags": ["a", 1]}},
    ][file % 4]


def fineweb_row(rng, file):
    """Parquet. Later dumps add a column, lack one, and store another in a wider type."""
    row = {
        "id": f"<urn:uuid:{rng.getrandbits(64):x}>",
        "language_score": rng.random(),
        "token_count": rng.randrange(999),
    }
    row |= {"date": None if file == 0 else "2024-02-20"} if file % 3 != 2 else {}
    row |= {"token_count": rng.randrange(999) + 0.5} if file % 4 == 3 else {}
    return row | ({"score": rng.random()} if file % 2 else {})


SHAPES = {
    "dclm": (dclm_row, "global-shard_{folder:02d}_of_10/local-shard_0_of_10/shard_{file:08d}_processed.jsonl.zst"),
    "dolma": (dolma_row, "source-{file:03d}/documents/part-0000.jsonl.gz"),
    "fineweb": (fineweb_row, "CC-MAIN-2024-{folder:02d}/{file:03d}_00000.parquet"),
}


def write_corpus(folder, shape, files, rows_per_file, length=200):
    """The files' paths, and all their rows in order. Each row has a "text" of its own."""
    make_row, name = SHAPES[shape]
    rng, paths, rows = random.Random(0), [], []
    for file in range(files):
        texts = text_rows(rows_per_file, length, start=len(rows))
        own = [{"text": f"{shape} {each['id']} {each['text']}", **make_row(rng, file)} for each in texts]
        path = folder / name.format(folder=file // 3, file=file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(own, path.name.partition(".")[2], group=max(4, rows_per_file // 4)))
        paths.append(str(path))
        rows += own
    return paths, rows


def essence(value):
    """`value` without what features may add: keys that are None, and a datetime in place of its text."""
    if isinstance(value, dict):
        return {name: essence(item) for name, item in value.items() if item is not None}
    return value.isoformat() if isinstance(value, datetime) else value
