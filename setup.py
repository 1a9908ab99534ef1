"""Installs `worldmodel_rl` and the `worldmodel-rl` command. Tool settings are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    name="worldmodel-rl",
    version="0.1.0",
    description="Model-based reinforcement learning: learn a world model, then train a policy inside it.",
    python_requires=">=3.14",
    classifiers=["Operating System :: POSIX :: Linux"],
    packages=[*find_packages(include=["worldmodel_rl", "worldmodel_rl.*"]), "worldmodel_rl.hparams"],
    package_dir={"worldmodel_rl": "worldmodel_rl", "worldmodel_rl.hparams": "hparams"},
    package_data={"worldmodel_rl": ["py.typed", "report/templates/*"], "worldmodel_rl.hparams": ["*.toml"]},
    include_package_data=False,
    entry_points={"console_scripts": ["worldmodel-rl = worldmodel_rl.cli.main:main"]},
    # constraints.txt has the exact versions that the tests run on.
    install_requires=[
        "absl-py>=2.1",
        "ale-py>=0.12",
        "av>=14",
        "cloudpickle>=3.0",
        "dask[distributed]>=2024.8",
        "filelock>=3.13",
        "gymnasium>=1.4",
        "jinja2>=3.1",
        "keras>=3.16",
        "numpy>=2.3,<2.6",  # TensorFlow 2.22 fails to import with 2.6.
        "onnx>=1.24",
        "pillow>=10.3",
        "psutil>=5.9",
        "pygame-ce>=2.5",
        "pyyaml>=6.0",
        "scipy>=1.13",
        "tensorboard>=2.22",
        "tensorflow>=2.22",
        "tf2onnx>=1.18",
        "tqdm>=4.66",
    ],
    extras_require={
        "dev": [
            "ai-edge-litert",
            "hypothesis",
            "import-linter",
            "mypy",
            "onnxruntime",
            "pettingzoo",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
        ],
        "gym": ["gym>=0.26"],
        "sb3": ["stable-baselines3>=2.9"],
    },
    # The default, build/, collides with Bazel's BUILD on case-insensitive file systems.
    options={"build": {"build_base": ".build"}},
)
