# Third-party packages come from the `python3` on PATH, so activate the virtual environment first:
#
#   bazel run //:worldmodel-rl -- hparams
#   bazel test //...

py_library(
    name = "worldmodel_rl_lib",
    srcs = glob(["worldmodel_rl/**/*.py"]),
    data = glob([
        "hparams/*.toml",
        "worldmodel_rl/report/templates/*",
    ]) + ["worldmodel_rl/py.typed"],
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_binary(
    name = "worldmodel-rl",
    srcs = ["worldmodel_rl/__main__.py"],
    main = "worldmodel_rl/__main__.py",
    deps = [":worldmodel_rl_lib"],
)

TESTS = glob(["tests/**/test_*.py"])

# Fixtures and toy envs, and the files that tests read or run.
py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        ["tests/**/*.py"],
        exclude = TESTS,
    ),
    data = glob(
        [
            "*.md",
            "docs/**",
            "examples/**",
            "pyproject.toml",
            "scripts/**",
            "tests/**",
        ],
        exclude = ["**/__pycache__/**"] + TESTS,
    ),
    imports = ["tests"],
    deps = [":worldmodel_rl_lib"],
)

# One target a file: tests/learners/test_returns.py is //:tests/learners/test_returns.
[
    py_test(
        name = path.removesuffix(".py"),
        timeout = "long",
        srcs = [
            "bazel/run_pytest.py",
            path,
        ],
        args = [path],
        main = "bazel/run_pytest.py",
        deps = [":test_support"],
    )
    for path in TESTS
]
