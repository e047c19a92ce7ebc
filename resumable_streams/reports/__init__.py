"""What a stream tells about itself: its progress, its size, and the documents behind its rows."""
