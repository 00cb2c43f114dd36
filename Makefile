PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test benchmark

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-dev.txt -e ".[dev,examples,integrations,peers,serving]"
	@# The tests read one file of timm, which needs none of its dependencies.
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps timm==1.0.32
	touch $@
