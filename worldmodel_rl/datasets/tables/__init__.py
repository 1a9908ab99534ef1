"""Logs that are tables: CSV, Parquet and Excel files, and DataFrames. Start reading at `conversion.py`."""
