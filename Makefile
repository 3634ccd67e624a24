PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-slow lint bench

train: .venv/.run
	$(BIN)/python -m tfdist_rnn.train --strategy=mirrored $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-slow: .venv/.test
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.run
	$(BIN)/python benchmarks/training_step.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[plots]'
	touch $@

.venv/.test .venv/.lint: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
