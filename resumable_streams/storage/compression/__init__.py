"""Decoders that can restart in the middle of a file."""
