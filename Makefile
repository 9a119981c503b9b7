PYTHON ?= python3
VENV ?= .venv
# Extra pip requirements for a new environment, such as "jax==0.10.2" or "jax[cuda13]".
WITH ?=
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest

.PHONY: test parity test-install lint

test: $(VENV)/installed
	$(PYTEST) -n 2

parity: $(VENV)/upstream-installed
	$(PYTEST) -m parity

test-install: $(VENV)/installed
	$(PYTEST) -m install

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(foreach item,$(WITH),"$(item)")
	touch $@

$(VENV)/upstream-installed: $(VENV)/installed
	$(BIN)/python -m pip install --quiet torch==2.13.0 laya==0.4.15
	touch $@
