# Each target installs what it needs into .venv first.

PYTHON ?= python3
BIN := .venv/bin
PACKAGES := compiler transport placer replica
export JAX_PLATFORMS := cpu

.PHONY: demo test lint chaos bench

demo: .venv/installed
	$(BIN)/replica demo

test: .venv/installed-test
	$(BIN)/pytest --numprocesses auto --dist loadfile

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/installed
	$(BIN)/python tests/chaos.py --faults 100

bench: .venv/installed-test
	benchmarks/run $(BIN)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Workers start sooner from bytecode, which some environments never write by themselves.
.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
