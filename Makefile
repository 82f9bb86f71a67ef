PYTHON ?= python3
VENV ?= .venv
# Extra requirements for pip, such as PIN='dask==2026.7.1'.
PIN ?=
CUDA ?= 13
BIN := $(VENV)/bin

.PHONY: bench demo test test-gpu lint

demo: $(VENV)/installed
	$(BIN)/python examples/flights.py

bench: $(VENV)/installed
	$(BIN)/python benchmarks/bench.py $(BENCH_ARGS)

test: $(VENV)/installed
	$(BIN)/pytest $(PYTEST_ARGS)

# With the Dask that dask-cuda pins, so in an environment of its own. CUDA=12 is for older drivers.
test-gpu:
	$(MAKE) test VENV=.venv-cuda$(CUDA) PIN="--editable '.[cuda$(CUDA)]'" PYTEST_ARGS='-m gpu'

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --editable . --group dev $(PIN)
	touch $@
