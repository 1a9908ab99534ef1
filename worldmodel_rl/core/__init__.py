"""Primitives shared by all layers: spaces and their coding, nests, seeds, events, errors and files."""
