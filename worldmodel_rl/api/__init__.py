"""The public Python API: the functions and classes that users call."""
