# Every target sets up what it needs. To use an environment of your own: make test VENV=path/to/venv

PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BAZEL_TARGETS ?= //...

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
BAZEL_PREFIX := $(abspath .tools/bazel)

.PHONY: help install install-extras install-sb3 demo test test-all lint format package-check bazel-test

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "%-15s %s\n", $$1, $$2}' Makefile

install: $(INSTALLED) ## Create the virtual environment, with the package and the development tools

install-extras: install ## Add gym and tensor2tensor's HParams, which some tests need
	$(PIP_INSTALL) --editable ".[gym]"
	$(PIP_INSTALL) --no-deps tensor2tensor

install-sb3: install ## Add Stable-Baselines3, for one slow test and the peer benchmarks (6 GB with PyTorch)
	$(PIP_INSTALL) --editable ".[sb3]"

demo: install ## Learn CartPole from 2,000 real steps, into runs/demo
	$(BIN)/worldmodel-rl train --output_dir=runs/demo \
		--loop_hparams=rl_env_name=CartPole-v1,num_real_env_frames=2000

test: install ## Run the tests, without the slowest
	$(PYTEST) -m "not slow"

test-all: install ## Run all tests
	$(PYTEST)

lint: install ## Check style, types and the layering of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install ## Sort imports and format the code
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

package-check: install ## Check that a wheel and a git URL of the last commit install and run
	$(BIN)/python .ci/check_packaging.py

# --batch leaves no server running afterwards.
bazel-test: install | $(BAZEL_PREFIX)/bin/bazel ## Build and test with Bazel, which micromamba installs
	PATH="$(BIN):$$PATH" JAVA_HOME="$(BAZEL_PREFIX)/lib/jvm" \
		$(BAZEL_PREFIX)/bin/bazel --batch test $(BAZEL_TARGETS)

$(INSTALLED): setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable ".[dev]"
	touch $@

$(BAZEL_PREFIX)/bin/bazel:
	micromamba create --quiet --yes --prefix $(BAZEL_PREFIX) --channel conda-forge bazel=$$(cat .bazelversion)
