"""Imports point one way, and only a node's own file knows its kind, as docs/architecture.md says."""

import ast
import re
from pathlib import Path

import resumable_streams
from resumable_streams.core.config import Config
from resumable_streams.core.node import Node

PACKAGE = Path(resumable_streams.__file__).parent
NODE_FOLDERS = ("stages", "sources", "hf", "stream")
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


def below(base):
    return {each for direct in base.__subclasses__() for each in {direct, *below(direct)}}


def concrete(base):
    """The package's classes for single kinds. Those in `core/`, `sources/base.py` and `config.py` stand for roles."""
    roles = ("resumable_streams.core.", "resumable_streams.sources.base", "resumable_streams.sources.config")
    homes = tuple(f"resumable_streams.{folder}." for folder in NODE_FOLDERS)
    return {each for each in below(base) if each.__module__.startswith(homes) and not each.__module__.startswith(roles)}


def outside_the_nodes():
    for path in sorted(PACKAGE.rglob("*.py")):
        if path.relative_to(PACKAGE).parts[0] not in ("storage", "formats", *NODE_FOLDERS):
            yield from ((str(path.relative_to(PACKAGE)), node) for node in ast.walk(ast.parse(path.read_text())))


def words_in(node):
    return {getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node)}


def test_only_the_nodes_folders_import_a_concrete_node():
    names = {each.__name__ for each in concrete(Node)}
    assert {"Files", "Shuffle", "Mix", "TableMap"} <= names
    imported = [
        (path, alias.name)
        for path, node in outside_the_nodes()
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]
    assert [each for each in imported if each[1] in names] == []


def is_a_kind_test(node, classes):
    if isinstance(node, ast.MatchClass):
        return bool(words_in(node.cls) & classes)
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass"):
        return bool(words_in(node.args[1]) & classes)
    if isinstance(node, (ast.Compare, ast.Match)):
        text = ast.unparse(node.subject if isinstance(node, ast.Match) else node)
        return bool(re.search(r"(?<!dtype)\.kind\b|\['kind'\]", text))
    return False


def test_few_lines_outside_them_test_a_kind():
    classes = {each.__name__ for each in concrete(Node) | concrete(Config)}
    lines = sorted({(path, node.lineno) for path, node in outside_the_nodes() if is_a_kind_test(node, classes)})
    assert 0 < len(lines) <= 15, lines
