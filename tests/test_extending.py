"""A new stage and a new format, defined in this file alone, get all that the package's own have."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import datasets
import pytest

import resumable_streams as rs
from resumable_streams.cli import main
from resumable_streams.core.block import Block, resume
from resumable_streams.core.branches import Branches
from resumable_streams.core.config import Config
from resumable_streams.core.inputs import Input
from resumable_streams.core.node import Stage
from resumable_streams.core.position import START, at
from resumable_streams.formats.lines import LineReader, each_line
from resumable_streams.hf.readers import FORMATS, Format
from resumable_streams.state.schema import sealed
from resumable_streams.testing import assert_resumes
from tests.support.data import ids, load, through_json, write_shards


class TurnsConfig(Config, frozen=True, tag="turns"):
    shown = ("rows",)

    rows: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Turns(Branches):
    """Some rows of each parent in turn, until all have ended."""

    config: TurnsConfig

    def open(self, lane, position):
        return resume(self._blocks(lane, position["at"] or [START] * len(self.parents)), position, lane)

    def inputs(self, anchor):
        return [Input(position) for position in anchor]

    def _blocks(self, lane, anchor):
        cursors = [parent.cursor(self.lane_for(i, lane), anchor[i]) for i, parent in enumerate(self.parents)]
        while any(cursor.ready() for cursor in cursors):
            start = at([cursor.position() for cursor in cursors])
            taken = [cursor.take(self.config.rows) for cursor in cursors]
            rows = [row for each in taken for row in each.rows]
            origins = [origin for each in taken for origin in each.origins]
            yield Block(rows, origins, start, at([cursor.position() for cursor in cursors]))


@pytest.fixture
def turns(tmp_path):
    """Rows 0 to 59 in JSONL, and 100 to 129 in Parquet."""
    first = write_shards(tmp_path / "a", "jsonl", [40, 20])
    second = write_shards(tmp_path / "b", "parquet", [30], start=100)

    def make(lanes=1, rows=3):
        a, b = (rs.resumable(load(files), lanes=lanes) for files in (first, second))
        return a.with_root(Turns(config=TurnsConfig(rows), parents=(a.run.plan.root, b.run.plan.root)))

    return make


EVERY_ROW = [*range(60), *range(100, 130)]


@pytest.mark.parametrize("lanes", [1, 3])
def test_the_stage_resumes(turns, lanes):
    assert (
        sorted(ids(assert_resumes(lambda: turns(lanes).shuffle(seed=0, buffer_size=5), stops=range(0, 91, 7))))
        == EVERY_ROW
    )
    assert ids(islice(turns(), 8)) == [0, 1, 2, 100, 101, 102, 3, 4]


def test_the_stage_has_progress_also_from_a_state_alone(turns, tmp_path, capsys):
    stream, shares = turns(), []
    for count, _ in enumerate(stream, 1):
        shares.append(stream.progress().share)
        if count == 45:
            (tmp_path / "state.json").write_text(json.dumps(stream.state_dict()))
    assert shares == sorted(shares) and shares[0] < 0.05 and 0.3 < shares[44] < 0.7 and shares[-1] > 0.99
    assert main(["inspect", "--json", str(tmp_path / "state.json")]) == 0
    assert json.loads(capsys.readouterr().out)["share"] == shares[44]


def test_the_stage_has_an_estimate_and_a_repr(turns):
    assert turns().estimate().rows == 90
    assert turns().filter(lambda row: row["id"] >= 100).repeat(2).estimate().rows == 60
    assert "turns(rows=3) of" in repr(turns())


def test_the_stage_has_documents(turns):
    rows = list(turns(lanes=2))
    assert [each.row for each in turns(lanes=2).documents(None, step=4, global_batch=5)] == rows[15:20]


@pytest.mark.parametrize("stop", [1, 17, 70])
def test_the_stage_goes_through_changes_of_lanes_and_of_its_own_config(turns, stop):
    seen, state = [], None
    for lanes, rows, count in ((2, 3, stop), (5, 3, 7), (3, 4, None)):
        stream = turns(lanes, rows)
        if rows == 4:
            with pytest.raises(rs.StateMismatchError, match="rows of turns was 3 and is 4 now"):
                stream.load_state_dict(state, allow={"lanes"})
        if state:
            stream.load_state_dict(state, allow={"lanes", "pipeline"} if rows == 4 else {"lanes"})
        seen += ids(islice(stream, count))
        state = through_json(stream.state_dict())
    assert sorted(seen) == EVERY_ROW


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan.update(kind="of_a_later_release"), "unknown kind 'of_a_later_release'"),
        (lambda plan: plan.update(of_a_later_release=1), "unknown field `of_a_later_release`"),
        (lambda plan: plan["from"][0].update(format="later"), "unknown format 'later'"),
    ],
)
def test_a_state_with_a_stage_or_a_format_that_is_not_defined_is_refused(turns, edit, message):
    state = through_json(turns().state_dict())
    edit(state["plan"])
    with pytest.raises(rs.StateMismatchError, match=message):
        turns().load_state_dict(sealed(state), allow={"pipeline", "files"})


@dataclass(frozen=True, kw_only=True, eq=False)
class Fasta(LineReader):
    """A record is a line `>id`, and then the lines of its sequence."""

    name = "fasta"

    @property
    def starts_record(self):
        return lambda data, at: data[at : at + 1] == b">"

    def parse_block(self, data):
        return None

    def parse_carefully(self, file, lines):
        records = []
        for offset, line in each_line(lines):
            if line.startswith(b">"):
                records.append((offset, {"id": line[1:].decode().strip(), "sequence": ""}))
            else:
                records[-1][1]["sequence"] += line.decode().strip()
        return iter(records)


@pytest.fixture
def fasta(tmp_path, monkeypatch):
    pytest.importorskip("datasets.packaged_modules.fasta")
    entry = Format(lambda builder, common, fallback: Fasta(**common), "batch_size max_batch_bytes columns")
    monkeypatch.setitem(FORMATS, "Fasta", entry)

    def make(name):
        text = "".join(f">{name}{n:02d}\nACGT{'A' * (n % 3)}\nTTGA\n" for n in range(60))
        (path := tmp_path / f"{name}.fasta").write_text(text)
        options = {"columns": ["id", "sequence"], "split": "train", "streaming": True}
        return datasets.load_dataset("fasta", data_files=str(path), **options)

    return make


def test_the_format_gives_the_rows_of_datasets_and_resumes_by_seeking(fasta):
    dataset = fasta("a")
    rows = assert_resumes(lambda: rs.resumable(dataset))
    assert rows == list(dataset) and "seeks to a byte offset" in rs.resumable(dataset).explain()
    assert rs.resumable(dataset).estimate().rows == 60
    assert [each.row for each in rs.resumable(dataset, lanes=1).documents(None, step=9, global_batch=4)] == rows[32:36]
    stream = rs.resumable(dataset, lanes=3)
    assert len(list(islice(stream, 30))) == 30 and stream.progress().share == pytest.approx(0.5, abs=0.05)


def test_a_source_of_the_format_goes_on_after_it_has_left_and_the_lanes_have_changed(fasta):
    sources, seen, state = {name: fasta(name) for name in "ab"}, Counter(), None
    for names, lanes, count in (("ab", 3, 31), ("a", 2, 9), ("ab", 4, None)):
        chosen = {name: sources[name] for name in names}
        stream = rs.mix(chosen, dict.fromkeys(names, 1), max_epochs=1, lanes=lanes)
        if state:
            stream.load_state_dict(state, allow={"lanes", "pipeline"})
        seen.update(row["id"] for row in islice(stream, count))
        state = through_json(stream.state_dict())
    assert len(seen) == 120 and set(seen.values()) == {1}


def test_a_tag_that_is_taken_is_refused():
    class OtherConfig(Config, frozen=True, tag="shuffle"):
        pass

    with pytest.raises(TypeError, match="The tag 'shuffle' of Other's config is that of Shuffle"):

        class Other(Stage):
            config: OtherConfig


def test_a_stage_that_does_not_declare_its_config_is_not_saved():
    class UndeclaredConfig(Config, frozen=True, tag="undeclared"):
        pass

    stream = rs.resumable([{"n": 1}])
    with pytest.raises(TypeError, match="Declare `config: UndeclaredConfig`"):
        stream.with_root(Stage(config=UndeclaredConfig(), parents=(stream.run.plan.root,))).state_dict()


class ForgetfulConfig(Config, frozen=True, tag="forgetful"):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class Forgetful(Stage):
    config: "ForgetfulConfig"

    def open(self, lane, position):
        return (block._replace(rows=block.rows[1:]) for block in self.parent.open(lane, position))


def test_a_stage_that_drops_a_row_and_keeps_its_origin_is_stopped():
    stream = rs.resumable([{"n": 1}, {"n": 2}])
    with pytest.raises(AssertionError, match="forgetful must give one origin for each row"):
        list(stream.with_root(Forgetful(config=ForgetfulConfig(), parents=(stream.run.plan.root,))))
