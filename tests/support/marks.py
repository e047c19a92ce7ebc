"""Marks for tests that cause one known warning on their way to something else. Other tests assert each warning."""

import pytest

skips_over_1_percent = pytest.mark.filterwarnings('ignore:on_bad_row="skip" has passed more than 1%')
replays_a_shard = pytest.mark.filterwarnings("ignore:Exact, but not immediate")
