PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SAMPLE := sample_traces/train.pt.trace.json.gz

.PHONY: demo test lint bench bench-ranks samples

demo: $(VENV)/.installed
	$(BIN)/analyze $(SAMPLE)

test: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -q

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# TRACE=path benchmarks your own trace; without it, one is generated.
bench: $(VENV)/.bench .venv-hta/.installed
	$(BIN)/python -m benchmarks.speed --hta-python .venv-hta/bin/python $(TRACE)

bench-ranks: $(VENV)/.bench
	$(BIN)/python -m benchmarks.ranks

# Needs a CUDA GPU and a Python with torch; nothing is installed.
samples:
	$(PYTHON) examples/record_samples.py sample_traces

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/python -m pip install -q torch==2.13.0 -e '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e '.[bench]'
	touch $@

.venv-hta/.installed:
	$(PYTHON) -m venv .venv-hta
	.venv-hta/bin/python -m pip install -q holistictraceanalysis 'pandas==2.2.*'
	touch $@
