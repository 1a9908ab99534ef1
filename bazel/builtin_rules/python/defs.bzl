"""What Bazel's own packages load from rules_python."""

py_binary = native.py_binary
py_test = native.py_test
