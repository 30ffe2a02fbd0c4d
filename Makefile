PYTHON ?= python3
VENV ?= .venv
PARAMS ?= quick
DEVICE ?= cpu
BIN := $(VENV)/bin

.PHONY: study lab tutorials test lint bench

study: $(VENV)/.study
	$(BIN)/mhui run "$(PARAMS)"

lab: $(VENV)/.lab
	OMP_WAIT_POLICY=PASSIVE $(BIN)/jupyter lab --notebook-dir=. notebooks/0_start.ipynb

tutorials: $(VENV)/.study
	$(BIN)/python -m scripts.refresh_notebooks notebooks/explorer.ipynb notebooks/tutorials/*.ipynb

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks --device $(DEVICE)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.study: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.lab $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[$*]"
	touch $@
