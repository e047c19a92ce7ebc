"""Real text that does not repeat: the source, headers, data and prose of the packages that are installed here."""

import sysconfig
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from . import harness

PATTERNS = ("*.dist-info/METADATA", "**/*.md", "**/*.rst", "**/*.txt", "**/*.json", "**/*.pyi", "**/*.h", "**/*.py")
BYTES, FILES = 240e6, 12


def documents():
    """Of 3 KB on average, with log-normal lengths as on the web."""
    rng, size, packages = np.random.default_rng(0), 0, Path(sysconfig.get_path("purelib"))
    for path in (path for pattern in PATTERNS for path in sorted(packages.glob(pattern)) if path.is_file()):
        text, start = path.read_text(errors="replace"), 0
        while start < len(text):
            yield text[start : (start := start + 1 + int(rng.lognormal(7.7, 1.0)))]
        if (size := size + len(text)) >= BYTES:
            return


def files():
    """Parquet with groups of 1,000 rows, kept between runs."""
    folder = harness.folder / "data" / "real-text"
    paths = [folder / f"part-{number:03d}.parquet" for number in range(FILES)]
    if not paths[-1].exists():
        folder.mkdir(parents=True, exist_ok=True)
        texts = list(documents())
        for number, path in enumerate(paths):
            own = texts[len(texts) * number // FILES : len(texts) * (number + 1) // FILES]
            pq.write_table(pa.table({"text": own}), path, row_group_size=1000)
    return list(map(str, paths))
