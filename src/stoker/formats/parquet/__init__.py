"""Parquet files, read by pyarrow one row group at a time."""
