"""Batched envs and wrappers that run in the graph."""
