"""CSV whose rows have more fields than its header."""

import pytest

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import load


@pytest.fixture
def csv_of(tmp_path):
    def write(content, **options):
        (path := tmp_path / "a.csv").write_text(content)
        return load(path, **options)

    return write


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("word,size\nr1,ant,3\nr2,bee,4\n", {}),
        ('"word"\t"size"\n"7"\t"a\nt"\t3\n\n"3"\t"bee"\t4\n"9"\t"cow"\t5', {"sep": "\t"}),
    ],
)
def test_row_labels_cannot_be_told_from_a_title_and_need_index_col(csv_of, small_reads, content, options):
    small_reads()
    with pytest.raises(rs.BadDataError, match=r"skiprows=1.*index_col=0"):
        list(rs.resumable(csv_of(content, **options), on_bad_row="skip"))
    with pytest.warns(rs.ResumableWarning, match="REPLAYS"):
        rows = assert_resumes(lambda: rs.resumable(csv_of(content, index_col=0, **options)))
    assert rows == list(csv_of(content, index_col=0, **options)) and rows[1]["word"] == "bee"


def test_a_separator_at_each_rows_end_names_the_option_that_works(csv_of):
    content = "word,size\nant,3,\nbee,4,\n"
    with pytest.raises(rs.BadDataError, match="index_col=False"):
        list(rs.resumable(csv_of(content)))
    with pytest.warns(rs.ResumableWarning, match="REPLAYS"):
        rows = list(rs.resumable(csv_of(content, index_col=False)))
    assert rows == [{"word": "ant", "size": 3}, {"word": "bee", "size": 4}]


def test_one_long_first_row_shifts_no_column(csv_of):
    dataset = csv_of("word,size\nant,red,3\n" + "bee,4\n" * 200)
    with pytest.raises(rs.BadDataError, match="3 fields and the header 2"):
        list(rs.resumable(dataset))
    assert list(rs.resumable(dataset, on_bad_row="skip")) == [{"word": "bee", "size": 4}] * 200
