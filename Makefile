# Each target installs what it needs into .venv first.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := compiler transport placer replica
export JAX_PLATFORMS := cpu

.PHONY: demo test test-slow test-jax test-newest lint chaos bench

demo: $(VENV)/installed
	$(BIN)/replica demo

test: $(VENV)/installed-test
	$(BIN)/pytest --numprocesses auto --dist loadfile -m "not slow"

test-slow: $(VENV)/installed-test
	$(BIN)/pytest --numprocesses auto --dist loadfile -m slow

# What depends on the release of JAX or Python: the bridge, the text that JAX and XLA print, the
# manual, and the reading of bytecode.
test-jax: $(VENV)/installed-test
	$(BIN)/pytest --numprocesses auto --dist loadfile tests/replica/jax tests/compiler/spmd \
		tests/replica/cli/test_check.py tests/compiler/text tests/compiler/ops/test_custom_call.py \
		tests/test_manual.py tests/replica/frontend/test_manual.py \
		tests/replica/frontend/test_caching.py tests/replica/frontend/test_repeatability.py

# Python 3.11 gets the oldest JAX that is supported, and 3.13 the newest.
test-newest:
	python=$$(.ci/python 3.13) && $(MAKE) VENV=.venv-newest PYTHON="$$python" demo test-jax

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(VENV)/installed
	$(BIN)/python tests/chaos.py --faults 100

bench: $(VENV)/installed-test
	benchmarks/run $(BIN)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Workers start sooner from bytecode, which some environments never write by themselves.
$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@

$(VENV)/installed-test: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
