PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint gpu

demo: $(VENV)/installed
	$(BIN)/artstore demo

test: $(VENV)/installed
	$(BIN)/pytest -n auto

gpu: $(VENV)/installed
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks gpu

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
