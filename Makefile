# Any Python from 3.11 to 3.13 will do: make test PYTHON=python3.12
PYTHON ?= $(firstword $(foreach name,python3.11 python3.12 python3.13 python3,$(shell $(name) -c '' 2>/dev/null && echo $(name))))
BIN := .venv/bin

.PHONY: demo test lint setup

demo: setup
	$(BIN)/python tutorials/pension_plans.py

test: lint
	$(BIN)/pytest -q

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

# Torch goes in first, at the version that the tests are run against.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
