"""Online learning: the caller's process acts and writes the step log, and a subprocess trains on it."""
