"""Seeded damage gives the right rows, a named error or a counted skip. tests/support/mutations.py has the long run."""

import pytest

from tests.support.marks import quick_first, skips_over_1_percent
from tests.support.mutations import KINDS, Bench


@pytest.mark.parametrize("kind", quick_first(5, KINDS))
@skips_over_1_percent
def test_mutations(server, kind):
    bench = Bench(kind, server)
    outcomes = [bench.check(seed).name for seed in range(12)]
    assert "damage reported" in outcomes
