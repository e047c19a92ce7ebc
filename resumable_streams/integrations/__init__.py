"""One file or folder for each framework."""
