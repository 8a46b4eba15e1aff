PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
READY := .venv/.installed
VLLM := .venv-vllm
# Imports take several times longer without cached bytecode, and every worker repeats them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo models test test-long test-vllm lint

install: $(READY)

# torch goes first and alone, so that a machine that offers a CPU build gets it.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/offrl demo

# The tests run offline, and skip what needs a model that could not be fetched.
models: install
	-$(BIN)/python tests/support/download.py

test: models
	$(BIN)/pytest -q

test-long: models
	$(BIN)/pytest -q -m long

test-vllm: $(VLLM)/.installed
	$(VLLM)/bin/pytest -q -m vllm tests/test_vllm.py

$(VLLM)/.installed: .ci/install-vllm
	PYTHON=$(PYTHON) bash .ci/install-vllm $(VLLM) $(TORCH)
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
