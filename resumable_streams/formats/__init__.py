"""One reader a format: bytes in, rows and anchors out."""
