"""ResumableLoader: one global order of rows, on any number of ranks and workers."""
