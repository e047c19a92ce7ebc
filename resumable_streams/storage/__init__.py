"""Bytes: listings, ranged reads, retries, file identity and decompression."""
