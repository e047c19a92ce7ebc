"""What only runs that began under state format 1 need."""
