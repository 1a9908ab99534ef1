workspace(name = "worldmodel_rl")

# The build uses only Bazel's built-in rules. This stand-in keeps Bazel from downloading the rule sets that
# its own packages load, so that the build works offline.
[
    local_repository(
        name = name,
        path = "bazel/builtin_rules",
    )
    for name in [
        "bazel_skylib",
        "rules_cc",
        "rules_python",
    ]
]
