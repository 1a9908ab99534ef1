"""Environments: `batched` runs in the TensorFlow graph, and `gym` runs on the host."""
