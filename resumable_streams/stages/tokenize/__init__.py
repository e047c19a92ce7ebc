"""`tokenize` and `tokenize_chat`."""
