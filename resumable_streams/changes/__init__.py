"""Loading a state into a run that has changed.

`restore` loads every state. `matching` finds each saved source among the present ones, and `differences` lists what has
changed. If anything has, `change` runs the rest: `saved_plan` builds the saved plan again, `remainder` works out what
its lanes have not read, and `assign` gives that to the new lanes.
"""
