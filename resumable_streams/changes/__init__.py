"""Loading a state into a run that has changed.

`matching` finds each saved source among the present ones, and `differences` lists what has changed. `saved_plan` builds
the saved plan again, so that `remainder` can work out what its lanes have not read. `change` deals that to new lanes.
"""
