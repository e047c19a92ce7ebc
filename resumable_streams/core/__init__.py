"""Blocks of rows, the positions between them, and the plan that is opened at a position."""
