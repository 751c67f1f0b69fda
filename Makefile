PYTHON ?= python3

.PHONY: lab test lint

lab: .venv/.installed
	.venv/bin/labkit lab $(ARGS)

# Idle OpenMP threads would spin on the cores that the other worker needs.
test: .venv/.installed
	OMP_WAIT_POLICY=PASSIVE .venv/bin/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev]" $(PIP_ARGS)
	touch $@
