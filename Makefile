PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-slow lint torch bench

train: .venv/.plots
	$(BIN)/python -m tfdist_rnn.train --strategy=mirrored $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-slow: .venv/.test
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A large download, so the tests that need it skip until it is asked for.
torch: .venv/.torch

bench: .venv/.plots .venv/.onnx .venv/.torch
	$(BIN)/python benchmarks/compare.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.plots .venv/.onnx .venv/.test .venv/.lint: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv/.torch: | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0
	touch $@
