PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CIFAR10 ?= $(or $(ROBUSTBENCH_LM_TEST_DATA),.)/cifar10-subset.npz

.PHONY: bench install-dev pages test test-minimum lint gate gpu

## Compare three losses on MNIST, and write reports/quick/report.html.
bench: $(VENV)/.installed
	$(BIN)/run-bench quick

## Create .venv with what the tests and checks need.
install-dev: $(VENV)/.installed-dev

## Run the tests. Those that need a GPU, Chromium or the test data skip without it.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

## Run the tests on the least versions that the package allows. Needs uv.
test-minimum:
	uv venv --clear $(VENV)/minimum
	uv pip install --python $(VENV)/minimum --resolution lowest-direct --editable ".[timm,cluster,onnx,hf,parquet,trees,tensorboard]"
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

## Run a study, such as publish-mnist, keep its results in reports/published, and make its page from those.
publish-%: $(VENV)/.installed
	$(BIN)/run-bench $*
	$(BIN)/python reports/publish.py reports/$*

## Make the published pages again from their results, after a change to the report.
pages: $(VENV)/.installed
	for run in reports/published/*/run.json; do $(BIN)/run-bench report "$${run%/*}" || exit; done

## The GPU tests and benchmarks, and then two presets in an empty store. CIFAR10 names the second one's data.
gpu: $(VENV)/.installed-dev
	@test -f "$(CIFAR10)" || { echo "There is no $(CIFAR10). Give CIFAR10=FILE; see reports/README.md."; exit 2; }
	$(BIN)/pytest -m gpu tests/gpu
	$(BIN)/python benchmarks/gpu.py
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
	$(BIN)/run-bench quick --device cuda --workers 4 --store "$$scratch" --set evaluate.batch_size=1024 && \
	$(BIN)/run-bench cifar10-fast --device cuda --workers 4 --store "$$scratch" --set evaluate.batch_size=1024 \
		--set "dataset.path=$(CIFAR10)"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[dev,torchattacks,timm,cluster,onnx,hf,parquet,trees,tensorboard]"
	touch $@ $(VENV)/.installed
