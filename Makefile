# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
KERNEL_SOURCES := $(wildcard batchgen/engine/kernels/csrc/*)

.PHONY: demo test quick lowest gpu lint format install

demo: install  ## Run a sample job with SmolLM2-360M-Instruct, and show the result
	$(BIN)/batchgen run jobs/reviews.yaml
	$(BIN)/python examples/show_table.py jobs/out/reviews.parquet

test: .venv/dev-installed  ## All the tests
	$(PYTEST) $(ARGS)

quick: .venv/dev-installed  ## Those that need no download, server or build
	$(PYTEST) -m "not slow" $(ARGS)

lowest: .venv/dev-installed  ## The quick tests, on the lowest versions that pyproject.toml allows
	.ci/lowest $(ARGS)

gpu: .venv/dev-installed  ## On an NVIDIA GPU: its tests, then its benchmark
	BATCHGEN_TEST_DEVICE=cuda $(BIN)/pytest tests/engine/gpu
	$(BIN)/python -m benchmarks.gpu

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev-installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

install: .venv/installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "batchgen needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py constraints.txt $(KERNEL_SOURCES) | $(BIN)/pip
	@echo "Installing batchgen and compiling its kernels. This takes a few minutes."
	$(BIN)/pip install -qq -c constraints.txt -e .
	@touch $@

.venv/dev-installed: pyproject.toml setup.py constraints.txt $(KERNEL_SOURCES) | $(BIN)/pip
	@echo "Installing batchgen with its development tools. This takes a few minutes."
	$(BIN)/pip install -qq -c constraints.txt -e '.[dev]'
	@touch .venv/installed $@
