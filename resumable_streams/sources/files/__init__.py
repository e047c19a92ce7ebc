"""A list of files as a source."""
