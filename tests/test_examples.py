"""The examples in docstrings run. In them `rs` is the package, and data.jsonl has three rows."""

import doctest
import importlib
import inspect
from pathlib import Path

import pytest

import resumable_streams as rs
from tests.test_reference import CALLS, OWNERS

PACKAGE = Path(rs.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_of_a_module(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"text": "c"}\n')
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(importlib.import_module(name), extraglobs={"rs": rs}):
        if "AutoTokenizer" not in test.docstring or has_stand_in_tokenizer():
            runner.run(test)
    assert runner.tries and not runner.failures


def has_stand_in_tokenizer():
    """A folder of the model's name stands in for the Hub."""
    if not importlib.util.find_spec("transformers"):
        return False
    from tests.support.models import byte_tokenizer

    byte_tokenizer().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return True


def test_each_documented_method_of_a_stream_or_a_loader_has_an_example():
    methods = {(owner, name) for owner, name, _ in CALLS if owner in ("stream", "loader")}
    assert len(methods) > 25
    assert [each for each in methods if ">>> " not in (inspect.getdoc(getattr(OWNERS[each[0]], each[1])) or "")] == []
