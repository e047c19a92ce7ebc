"""Parquet files, entered at a row group or a page."""
