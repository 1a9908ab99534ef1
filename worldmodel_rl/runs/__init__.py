"""Builds the objects of a run from its settings, and stores them in a run directory."""
