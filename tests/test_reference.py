"""docs/reference.md and docs/errors.md are held against the code."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import resumable_streams as rs

PACKAGE = Path(rs.__file__).parent
DOCS = Path(__file__).parents[1] / "docs"
REFERENCE, ERRORS = (DOCS / "reference.md").read_text(), (DOCS / "errors.md").read_text()
OWNERS = {"rs": rs, "stream": rs.ResumableStream, "loader": rs.ResumableLoader}
CALLS = re.findall(r"`(\w+)\.(\w+)\(([^`=]*)\)`", REFERENCE.replace("`rs.Retry()`, `rs.Limits()`", ""))


def arguments_of(function):
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.name != "self"]
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in own]
    return str(inspect.Signature(bare))[1:-1]


def test_each_public_name_is_listed():
    names = [f"rs.{name}" for name in rs.__all__]
    for prefix in ("stream", "loader"):
        classes = [each for each in OWNERS[prefix].__mro__ if each.__module__.startswith("resumable_streams")]
        members = {name: member for each in classes for name, member in vars(each).items() if name[0] != "_"}
        names += [
            f"{prefix}.{name}"
            for name, member in members.items()
            if member is not None and not (member.__doc__ or "").startswith("For integrations")
        ]
    for module in ("accelerate", "lightning", "torchtitan", "trainer", "trl"):
        exported = re.search(r"__all__ = (\[.*?\])", (PACKAGE / f"{module}.py").read_text())[1]
        names += [f"{module}.{name}" for name in ast.literal_eval(exported)]
    assert [name for name in names if not re.search(rf"{name}\b", REFERENCE + ERRORS)] == []


@pytest.mark.parametrize(
    ("owner", "name", "arguments"),
    [
        pytest.param(*call, id=".".join(call[:2]), marks=[pytest.mark.heavy] * (call[0] == "lightning"))
        for call in CALLS
    ],
)
def test_a_call_has_the_arguments_of_the_code(owner, name, arguments):
    if owner == "trainer":
        pytest.importorskip("transformers")
    module = OWNERS.get(owner) or importlib.import_module(f"resumable_streams.{owner}")
    assert arguments == arguments_of(getattr(module, name))


def text_of(node):
    """The literal parts of the strings in an expression, with a gap for each value that is filled in."""
    parts = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return "\0".join(parts)


def test_each_refusal_has_a_remedy_and_each_remedy_a_message():
    tables = ERRORS.partition("## ")[2]
    quoted = [words for cell in re.findall(r"^\| (`.*?) \|", tables, re.M) for words in re.findall("`(.*?)`", cell)]
    modules = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")]
    everything = "\0".join(map(text_of, modules))
    assert [words for words in quoted if words not in everything] == []

    classes = {name for name in rs.__all__ if name.endswith("Error")}
    messages = [
        text_of(node.args[0])
        for module in modules
        for node in ast.walk(module)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in classes and node.args
    ]
    sentences = [message for message in messages if len(message.split()) > 3]  # the others pass a message on
    assert len(sentences) > 50
    assert [message for message in sentences if not any(words in message for words in quoted)] == []
