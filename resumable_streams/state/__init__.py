"""Saving and loading: the JSON form of a snapshot, checkpoints on disk, and the owner of a run's state."""
