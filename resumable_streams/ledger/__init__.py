"""Which source rows a lane has handed on, and which it has still to read."""
