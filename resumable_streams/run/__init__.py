"""The running of a stream in one process: its loaded state, its epoch and its iterator."""
