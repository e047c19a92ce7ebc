"""Marks for tests that cause one known warning on their way to something else, and for costly cases."""

import pytest


def quick_first(count, cases):
    """`make test` runs the first `count` cases, and `make test-heavy` the rest."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[pytest.mark.heavy] * (number >= count))
        for number, case in enumerate(cases)
    ]


# Other tests assert each of these warnings.
skips_over_1_percent = pytest.mark.filterwarnings('ignore:on_bad_row="skip" has passed more than 1%')
replays_a_shard = pytest.mark.filterwarnings("ignore:Exact, but not immediate")
shares_files = pytest.mark.filterwarnings("ignore:.* share each file by row")
numbers_all_rows = pytest.mark.filterwarnings("ignore:.* so each of the .* lanes reads")
leaves_shards_in_order = pytest.mark.filterwarnings("ignore:.* mixes rows only within its buffer")
has_empty_shares = pytest.mark.filterwarnings("ignore:Source .* of a mix has no rows in some")
ranks_end_apart = pytest.mark.filterwarnings("ignore:Ranks read their own lanes")
blurs_a_schedule = pytest.mark.filterwarnings("ignore:Best fit reorders the documents")
