"""Events and metrics of a run, and their outputs: the console, JSON Lines, TSV and TensorBoard."""
