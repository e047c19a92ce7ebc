"""The package's imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

import resumable_streams

PACKAGE = Path(resumable_streams.__file__).parent
LAYERS = [
    "errors",
    "randomness",
    "storage",
    "formats",
    "ledger",
    "core",
    "sources",
    "stages",
    "state",
    "changes",
    "run",
    "hf",
    "reports",
    "stream",
    "loader",
    "integrations",
]


def test_no_layer_imports_a_later_one():
    imports = set()
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and parts[0] in LAYERS:
                imports.add((parts[0], (node.module or node.names[0].name).partition(".")[0]))
    assert ("stages", "core") in imports
    assert [pair for pair in imports if LAYERS.index(pair[1]) > LAYERS.index(pair[0])] == []
