"""The nodes of a plan, one a file. A node is immutable; opening it at a position gives blocks of rows."""
