"""The leaves of a plan: files and map-style data, and their partition into lanes."""
