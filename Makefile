PYTHON ?= python3
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint format test-install bench-trl

demo: .venv/installed
	$(BIN)/tailrace train recipes/demo.toml

test: lint
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

test-install: .venv/installed
	PYTHON=$(PYTHON) bash tests/install.sh

bench-trl: .venv/installed .venv-trl/installed
	$(BIN)/python benchmarks/trl/compare.py --trl-python .venv-trl/bin/python $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-trl/installed: benchmarks/trl/requirements.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/pip install --quiet --requirement benchmarks/trl/requirements.txt
	touch $@
