"""The choices that decide the order of rows. A run keeps those that it began with, so that its states stay valid."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    """The defaults are those of a new run. `stages/version1.py` and `version2.py` have those of earlier formats."""

    version: int = 3
    separates_equal_names: bool = True
    """Files of one name in different folders get different places in a shuffle."""
    shares_few_files: bool = True
    """With fewer files than lanes, a file that cannot be split is shared by row, so that no lane is empty."""
    rotates_shares: bool = True
    """On each later lap a lane reads its neighbour's share, so an empty share does not end or starve it."""
    draws_by_rows_left: bool = True
    """A shuffled concatenation draws each source by its estimated unread rows, and not by its bytes."""
    separates_random_numbers: bool = True
    """Users' functions draw other numbers on each branch, and generators also in each lap and epoch."""
    loads_items_together: bool = True
    """Items of map-style data get a seed each only once one of them has drawn a random number."""
    numpy_as_usual: bool = True
    """Users' functions get NumPy's usual bit generator, so that `np.random.seed(n)` gives its usual numbers."""
