"""From origins, or from a step of a run, back to the rows of the sources."""
