"""Converts frames to tracked objects and a terrain grid, and renders frames from them."""
