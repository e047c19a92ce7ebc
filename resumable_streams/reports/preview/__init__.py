"""`stream.preview`."""
