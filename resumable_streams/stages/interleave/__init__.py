"""`interleave_datasets`, and the shuffled concatenation."""
