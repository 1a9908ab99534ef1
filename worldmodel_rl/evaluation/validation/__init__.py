"""Tests a trained world model on held-out steps, for its interval calibration and its verdict."""
