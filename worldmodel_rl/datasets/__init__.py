"""Logged steps: recording them, and loading them from datasets, runs, arrays and CSV files."""
