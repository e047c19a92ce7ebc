import re
from pathlib import Path

import pytest

from tests.support.chats import conversations
from tests.support.data import write_shards

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


NEEDS = {
    "README": "transformers",
    "trainer": "transformers",
    "accelerate": "accelerate",
    "torchtitan": "tests.support.titan",
}
WITH_TOKENIZER, MODEL = {"chat", "pretraining"}, "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAVY = {"lightning", "torchtitan", "trl"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.heavy] * (page.stem in HEAVY))
        for page in PAGES
        if "```python" in page.read_text()
    ],
)
def test_the_samples_run(page, tmp_path, monkeypatch):
    if page.stem in NEEDS:
        pytest.importorskip(NEEDS[page.stem])
    write_shards(tmp_path / "data", "jsonl", [200, 200])
    for name in ("web", "code", "math", "books"):
        write_shards(tmp_path / "data" / name, "jsonl", [200, 200])
    write_shards(tmp_path / "data" / "chat", "jsonl", [200, 200], rows=conversations)
    if page.stem in WITH_TOKENIZER:  # a folder of the model's name stands in for the Hub
        pytest.importorskip("tests.support.models").byte_tokenizer().save_pretrained(tmp_path / MODEL)
    monkeypatch.chdir(tmp_path)
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(compile(sample, str(page), "exec"), names)


def test_the_links_lead_somewhere():
    targets = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert targets and [target for target in targets if not target.exists()] == []
