"""The entry point of every Bazel test target: runs pytest on the files that the arguments name."""

import os
import sys

import pytest

if __name__ == "__main__":
    report = os.environ["XML_OUTPUT_FILE"]
    sys.exit(pytest.main(["-p", "no:cacheprovider", f"--junitxml={report}", *sys.argv[1:]]))
