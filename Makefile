PYTHON ?= python3
VENV ?= .venv
# Extra pip requirements for a new environment, such as "jax==0.10.2" or "jax[cuda13]".
WITH ?=
# Extra arguments for pytest in `make test` and `make parity`.
ARGS ?=
MODEL ?= demo
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check $(foreach item,$(WITH),"$(item)")
ASK = --model $(MODEL) --questions examples/questions.json
FLOORS = $(shell sed -n '/^dependencies/,/^notebooks/p' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/')

# Many tests start Python anew, which is three times as slow without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow parity test-install test-notebooks test-floors lint install-all

demo: $(VENV)/installed
	$(BIN)/laya-jax predict $(ASK) --input examples/messages.csv
	$(BIN)/laya-jax eval examples/labelled.csv $(ASK) --save-logits out/logits.npz --report out/report.html
	$(BIN)/laya-jax calibrate out/logits.npz --out out/calibration.json

docs: $(VENV)/docs-installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs out/docs

test: $(VENV)/dev-installed
	$(PYTEST) -n 2 --dist worksteal $(ARGS)

test-slow: $(VENV)/dev-installed
	$(PYTEST) -m slow -n 2 --dist worksteal

parity: $(VENV)/upstream-installed
	XLA_FLAGS="$(XLA_FLAGS)" $(PYTEST) -m parity -n 2 --dist worksteal $(ARGS)

test-install: $(VENV)/dev-installed
	$(PYTEST) -m install tests/test_install.py

test-notebooks: $(VENV)/dev-installed $(VENV)/notebooks-installed
	XLA_FLAGS="$(XLA_FLAGS)" $(PYTEST) -m notebooks -n 2

# Every dependency at the lowest version that pyproject.toml allows.
test-floors:
	$(MAKE) test test-slow VENV=.venv-floors WITH="$(FLOORS)"

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/dev-installed $(VENV)/docs-installed $(VENV)/notebooks-installed: $(VENV)/%-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@ $(VENV)/installed

# One run of pip is much quicker than one for each extra.
install-all: | $(BIN)/python
	$(INSTALL) --editable ".[dev,docs,notebooks]"
	touch $(addprefix $(VENV)/,installed dev-installed docs-installed notebooks-installed)

$(VENV)/upstream-installed: $(VENV)/dev-installed
	$(INSTALL) torch==2.13.0 laya==0.4.15 fastapi
	touch $@
