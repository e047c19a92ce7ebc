"""`pack`: documents into rows of a fixed number of tokens."""
