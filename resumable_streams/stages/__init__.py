"""The operators of a pipeline, one in each file."""
