"""zstd, with restarts inside a frame."""
