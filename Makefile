PYTHON ?= python3
BIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)

.PHONY: leaderboard install test docs check-python

leaderboard: install
	$(BIN)/bench run leaderboard

install: .venv/installed

test: $(BIN)/tox
	$(BIN)/tox

docs: .venv/test-installed
	$(BIN)/python docs/generate_api.py

# An existing .venv may have been created by an older Python.
check-python:
	@python=$$(test -x $(BIN)/python && echo $(BIN)/python || echo $(PYTHON)); \
	$$python -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(PYTHON_VERSION)".split("."))))' || { \
		echo "evasion-bench needs Python $(PYTHON_VERSION) or later, but $$python is $$($$python -V 2>&1)."; \
		echo "Remove .venv if it exists, and run: make PYTHON=python$(PYTHON_VERSION)"; exit 1; } >&2

$(BIN)/pip: | check-python
	$(PYTHON) -m venv .venv

$(BIN)/tox: | $(BIN)/pip
	$(BIN)/pip install --quiet "tox>=4.71"

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/test-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[test]"
	touch $@
