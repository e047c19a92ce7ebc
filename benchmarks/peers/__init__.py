"""Benchmark adapters for peer data loaders. Each module has `FORMATS`, `prepare` and `open_rows`."""
