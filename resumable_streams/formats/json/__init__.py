"""JSON Lines files, and JSON files that are one document."""
