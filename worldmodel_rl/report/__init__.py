"""The HTML report. It is built from the JSON files of runs and does not import TensorFlow."""
