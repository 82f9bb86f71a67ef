PYTHON ?= python3
VENV ?= .venv
# Extra requirements for pip, such as PIN='dask==2026.7.1'.
PIN ?=
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/installed
	$(BIN)/python examples/flights.py

test: $(VENV)/installed
	$(BIN)/pytest $(PYTEST_ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --editable . --group dev $(PIN)
	touch $@
