PYTHON ?= python3
VENV ?= .venv
# Extra requirements for pip, such as PIN='dask==2026.7.1'.
PIN ?=
GROUP ?= dev
CUDA ?= 13
# How many test files run side by side, each on clusters of its own. 0 suits a debugger.
JOBS ?= 2
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile

.PHONY: bench demo test test-pure test-faults test-cuda test-gpu lint

demo: $(VENV)/installed
	$(BIN)/python examples/flights.py

bench: $(VENV)/installed
	$(BIN)/python benchmarks/bench.py $(BENCH_ARGS)

test: $(VENV)/installed
	$(PYTEST) -m 'pure or cluster' $(PYTEST_ARGS)

test-pure: $(VENV)/installed
	$(PYTEST) -m pure $(PYTEST_ARGS)

test-faults: $(VENV)/installed
	$(PYTEST) -m faults $(PYTEST_ARGS)

# With the Dask that dask-cuda pins, so in an environment of its own. CUDA=12 is for older drivers.
WITH_CUDA := VENV=.venv-cuda$(CUDA) GROUP=test PIN="--editable '.[cuda$(CUDA)]'" JOBS=0

test-cuda:
	$(MAKE) test $(WITH_CUDA) PYTEST_ARGS='-m cuda_packages tests/gpu'

test-gpu:
	$(MAKE) test $(WITH_CUDA) PYTEST_ARGS='-m gpu tests/gpu tests/test_examples.py'

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --editable . --group $(GROUP) $(PIN)
	touch $@
