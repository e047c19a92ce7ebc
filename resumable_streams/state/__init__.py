"""Saving and loading: the JSON form of a snapshot, and checkpoints on disk."""
