"""Distributed execution: sweep jobs on Dask workers, and one run on several devices or processes."""
