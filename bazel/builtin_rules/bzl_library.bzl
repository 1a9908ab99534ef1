"""What Bazel's own packages load from bazel_skylib."""

def bzl_library(name, **_kwargs):
    native.filegroup(name = name)
