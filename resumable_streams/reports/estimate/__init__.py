"""`stream.estimate()`: a sample of each source goes through the stages, and stands for the whole."""
