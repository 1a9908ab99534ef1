"""Gymnasium envs and wrappers that run on the host."""
