PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SAMPLE := sample_traces/slow_step.pt.trace.json.gz
PYTEST := -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal
WITHOUT_TORCH := --ignore tests/capture --ignore tests/with_torch

.PHONY: demo test test-quick test-lowest test-torch lint bench bench-ranks bench-iterations samples

demo: $(VENV)/.installed
	$(BIN)/analyze $(SAMPLE)

test: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python $(PYTEST)

test-quick: $(VENV)/.dev
	$(BIN)/python $(PYTEST) $(WITHOUT_TORCH) -m "not slow"

# The tests of analyze, on the oldest versions of its dependencies that pyproject.toml allows.
test-lowest: .venv-lowest/.installed
	PATH="$(abspath .venv-lowest/bin):$$PATH" .venv-lowest/bin/python $(PYTEST) $(WITHOUT_TORCH)

# The tests of capture on another release: make test-torch TORCH=2.4.0
test-torch:
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install -q torch==$(TORCH) -e '.[test]'
	.venv-torch/bin/python $(PYTEST) tests/capture

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TRACE=path benchmarks your own trace; without it, one is generated.
bench: $(VENV)/.bench .venv-hta/.installed
	$(BIN)/python -m benchmarks.speed --hta-python .venv-hta/bin/python $(TRACE)

bench-ranks: $(VENV)/.bench
	$(BIN)/python -m benchmarks.ranks

bench-iterations: $(VENV)/.bench
	$(BIN)/python -m benchmarks.iterations

# Needs a CUDA GPU and a Python with torch; nothing is installed.
samples:
	$(PYTHON) examples/record_samples.py sample_traces

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	$(BIN)/python -m compileall -q analyze capture  # as pip does for all but an editable install
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/python -m pip install -q torch==2.13.0 -e '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e '.[bench]'
	touch $@

.venv-lowest/.installed: pyproject.toml $(VENV)/.installed
	$(PYTHON) -m venv .venv-lowest
	$(BIN)/python .ci/lowest_versions.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install -q -c .venv-lowest/constraints.txt -e '.[test]'
	touch $@

.venv-hta/.installed:
	$(PYTHON) -m venv .venv-hta
	.venv-hta/bin/python -m pip install -q holistictraceanalysis 'pandas==2.2.*'
	touch $@
