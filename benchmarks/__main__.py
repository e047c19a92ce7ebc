"""python -m benchmarks [NAME ...]"""

import argparse
import importlib
import os
import platform
import warnings
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

from tqdm import tqdm

from . import harness

NAMES = [
    "pipeline",
    "tokens",
    "same_ids",
    "stages",
    "zstd",
    "memory",
    "many_files",
    "resume",
    "field",
    "network",
    "recipes",
    "shard_size",
    "order",
    "order_and_loss",
    "slices",
    "many_sources",
    "steering",
    "loader",
    "planning",
    "changes",
    "trainer",
    "soak",
    "against",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run benchmarks and write their tables.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(NAMES)}")
parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for the data, the tables and the plot")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"no benchmark is named {min(unknown)}")
harness.folder = options.out.resolve()
harness.folder.mkdir(parents=True, exist_ok=True)
warnings.simplefilter("ignore")
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
with tqdm(options.names or NAMES, unit="benchmark", disable=None) as bar:
    for name in bar:
        bar.set_description(name)
        rows = []
        for row in importlib.import_module(f"benchmarks.{name}").run():
            rows.append(row)
            (harness.folder / f"{name}.md").write_text(harness.tables(rows))
            bar.set_postfix_str(f"{len(rows)} results")
        bar.write(f"\n## {name}\n\n{harness.tables(rows)}")
