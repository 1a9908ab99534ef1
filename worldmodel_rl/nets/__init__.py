"""Layers, distributions, normalizers and the optimizer."""
