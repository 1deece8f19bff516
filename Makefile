PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: bench test test-minimum lint gate gpu
PUBLISHED := report.html summary.md summary.csv comparisons.csv tuning.csv

## Compare three losses on MNIST, and write reports/quick/report.html.
bench: $(VENV)/.installed
	$(BIN)/run-bench quick

## Run the tests. Those that need a GPU, Chromium or the test data skip without it.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

## Run the tests on the least versions that the package allows. Needs uv.
test-minimum:
	uv venv --clear $(VENV)/minimum
	uv pip install --python $(VENV)/minimum --resolution lowest-direct --editable ".[timm,cluster,onnx,hf,parquet]"
	uv pip freeze --python $(VENV)/minimum --exclude-editable > $(VENV)/minimum/pinned.txt
	uv pip install --python $(VENV)/minimum --constraint $(VENV)/minimum/pinned.txt --editable ".[dev]"
	$(VENV)/minimum/bin/pytest

## Style, types, and the direction of imports.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

## Train the `gate` preset in an empty store, and check it against the committed baseline.
gate: $(VENV)/.installed
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
	$(BIN)/run-bench gate --store "$$scratch/store" --out "$$scratch/run" && \
	$(BIN)/run-bench check reports/baselines/gate "$$scratch/run"

## Run a study, such as publish-mnist, and copy the files that are committed to reports/published.
publish-%: $(VENV)/.installed
	$(BIN)/run-bench $*
	mkdir -p reports/published/$*
	cd reports/$* && for file in $(PUBLISHED); do [ ! -f $$file ] || cp $$file ../published/$*; done

## The GPU tests and benchmarks.
gpu: $(VENV)/.installed-dev
	$(BIN)/pytest -m gpu tests/gpu
	$(BIN)/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[dev,torchattacks,timm,cluster,onnx,hf,parquet]"
	touch $@ $(VENV)/.installed
