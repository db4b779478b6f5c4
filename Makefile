PYTHON ?= python3
EXTRAS ?= cu13,dev
BIN := .venv/bin
NATIVE := CMakeLists.txt $(wildcard */native/*)

.PHONY: run test lint install

run: install
	$(BIN)/python run.py $(or $(ARGS),allocator=rmm chunk=128)

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

install: .venv/installed

$(BIN)/python:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info[:2] <= (3, 13) or sys.exit("alloclab needs Python 3.11 to 3.13: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$(EXTRAS)]'
	touch $@
