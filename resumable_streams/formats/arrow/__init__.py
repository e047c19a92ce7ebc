"""Arrow IPC streams and files."""
