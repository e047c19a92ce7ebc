"""CSV files and their relatives."""
