"""`stream.preview`, against real runs."""

import random
from html.parser import HTMLParser
from itertools import islice

import pytest

import resumable_streams as rs
from tests.support.data import load, write_shards
from tests.support.marks import quick_first
from tests.support.models import byte_tokenizer

MEANS = {"web": 60, "code": 200, "math": 20}
SCHEDULE = rs.Schedule({0: {"web": 8, "code": 2}, 100_000: {"web": 5, "code": 3, "math": 2}}, ramp=True)


def by_bytes(texts):
    return [list(text.encode()) for text in texts]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    def rows(mean):
        rng = random.Random(mean)
        return lambda count, start: [{"text": "x" * (1 + int(rng.expovariate(1 / mean)))} for _ in range(count)]

    folder = tmp_path_factory.mktemp("preview")
    files = {name: write_shards(folder / name, "jsonl", [400, 400], rows=rows(mean)) for name, mean in MEANS.items()}
    return {name: rs.resumable(load(own)).shuffle(0, buffer_size=10) for name, own in files.items()}


def tokenized(texts):
    return {name: each.tokenize(by_bytes) for name, each in texts.items()}


RECIPES = {
    "a ramp, and a source that leaves": lambda texts: rs.mix(
        tokenized(texts), SCHEDULE, by="tokens", max_epochs={"math": 1.5}, lanes=2
    ).pack(128, eos_token_id=0),
    "best fit that pads and truncates": lambda texts: rs.mix(tokenized(texts), SCHEDULE, by="tokens").pack(
        128, strategy="best_fit", overflow="truncate", window=8
    ),
    "best fit that drops": lambda texts: rs.mix(tokenized(texts), SCHEDULE, by="tokens").pack(
        128, strategy="best_fit", overflow="drop", window=8
    ),
    "by rows, with a filter after the mix": lambda texts: (
        rs.mix(tokenized(texts), dict.fromkeys(texts, 1)).filter(lambda row: len(row["input_ids"]) > 9).pack(128)
    ),
    "packed sources": lambda texts: rs.mix(
        {name: each.pack(128) for name, each in tokenized(texts).items()}, dict.fromkeys(texts, 1), by="tokens"
    ),
}


@pytest.mark.parametrize("name", quick_first(2, RECIPES))
def test_each_sources_tokens_and_epochs_are_those_of_a_run(texts, name):
    stream = RECIPES[name](texts)
    found = stream.preview(tokens=4000 * 128)
    assert sum(1 for _ in islice(stream, 4000)) == found.rows == stream.preview(rows=4000).rows and not found.ends_early
    progress = stream.progress()
    for source, real in progress.sources.items():
        assert found.sources[source].epochs == pytest.approx(real.epochs, rel=0.03)
        assert found.sources[source].tokens == pytest.approx(real.tokens, rel=0.03)
    pack = progress.pack
    assert found.padded == pytest.approx(pack.padded / (4000 * 128), abs=0.01)
    assert found.cut == pytest.approx(pack.cut / pack.packed, abs=0.03)
    assert found.dropped == pytest.approx(pack.dropped / (pack.packed + pack.dropped), abs=0.03)


@pytest.mark.parametrize("limit", [0.1, 0.3, 1.5])
def test_the_error_covers_the_rows_that_a_part_of_a_pass_draws(texts, limit):
    stream = rs.mix(tokenized(texts), dict.fromkeys(texts, 1), by="tokens", max_epochs=limit)
    found, _ = stream.preview(), list(stream)
    for name, real in stream.progress().sources.items():
        assert abs(found.sources[name].tokens - real.tokens) <= found.sources[name].tokens_error < 0.4 * real.tokens


def test_a_source_that_a_later_filter_drops_has_no_share():
    mixed = rs.mix({"short": [{"input_ids": [1]}], "long": [{"input_ids": [2] * 9}]}, {"short": 1, "long": 1})
    found = mixed.filter(lambda row: len(row["input_ids"]) > 1).pack(8).preview(tokens=9000).sources
    assert (found["short"].tokens, found["short"].share, found["long"].tokens) == (0, 0, pytest.approx(9000, rel=0.03))


def test_it_says_where_a_source_runs_out(texts):
    stream = next(iter(RECIPES.values()))(texts)
    math = stream.preview(tokens=1e6).sources["math"]
    for place, epochs in ((math.first_epoch_ends, 1), (math.leaves, 1.5)):
        list(islice(stream, round(place / 128) - 5))
        assert stream.progress().sources["math"].epochs == pytest.approx(epochs, abs=0.04)
    assert math.lengths[1] == pytest.approx(14, abs=2) and "mixes" in math.order


@pytest.mark.parametrize(
    "finish",
    [
        lambda stream: stream,
        lambda stream: stream.tokenize(by_bytes),
        lambda stream: stream.repeat(2.5).tokenize(by_bytes).pack(64),
        lambda stream: stream.tokenize(by_bytes).pack(64).repeat(None).take(3000),
        lambda stream: rs.mix({"a": stream, "b": stream}, {"a": 1, "b": 3}, max_epochs=1).tokenize(by_bytes).repeat(2),
    ],
)
@pytest.mark.filterwarnings("ignore:take")
def test_a_stream_that_ends_before_the_budget(texts, finish):
    stream = finish(texts["web"])
    rows = sum(1 for _ in stream)
    assert stream.preview().rows == pytest.approx(rows, rel=0.02) == stream.preview(rows=1e9).rows
    assert str(stream.preview(rows=1e9)).startswith("The stream ENDS after")


def test_a_small_stream_that_repeats_without_an_end():
    (source,) = rs.resumable([{"input_ids": [1] * 10}]).repeat(None).preview(tokens=1e12).sources.values()
    assert source.epochs == pytest.approx(1e11) and "NOT shuffled" in source.order


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.marked, self._last = set(), "", None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._last = tag

    def handle_endtag(self, tag):
        self._last = None

    def handle_data(self, data):
        self.marked += data * (self._last == "mark")


def test_the_loss_is_marked_and_the_corpus_stays_text(tmp_path):
    markup = '</pre><script>alert(1)</script><img src=x onerror="a()">&amp;'
    chat = [{"input_ids": byte_tokenizer()("Q?A!")["input_ids"], "completion_mask": [0, 0, 0, 1, 1]}]
    sources = {"<iframe>": rs.resumable([{"text": markup + "\x1b[2J"}]).tokenize(byte_tokenizer()), "chat": chat}
    found = rs.mix(sources, dict.fromkeys(sources, 1)).preview()
    assert "Q?⟦A!⟧" in str(found) and markup in str(found) and "\x1b" not in str(found)
    found.save(tmp_path / "page.html")
    for page in (Page((tmp_path / "page.html").read_text()), Page(found._repr_html_())):
        assert page.tags.isdisjoint({"script", "img", "iframe", "link"}) and "polygon" in page.tags
        assert markup in page.marked and "A!" in page.marked and "Q?" not in page.marked


@pytest.mark.parametrize("budget", [{"tokens": 0}, {"rows": "many"}, {"tokens": 9, "rows": 9}, {"tokens": 9}])
def test_a_wrong_budget_is_refused(budget):
    with pytest.raises(ValueError, match=r"must be a number|not both|have no tokens"):
        rs.resumable([{"text": "a"}]).preview(**budget)
