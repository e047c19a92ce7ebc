"""Loading a state into a run that has changed.

`restore.py` loads every state. A change is four steps:

1. `match.py` finds each saved source among the present ones, and each of its files.
2. `check.py` lists the differences, and refuses those that `allow=` does not name.
3. `remainder.py` works out what the saved lanes have not read.
4. `assign.py` gives that to the new lanes.
"""
