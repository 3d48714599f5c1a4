# Every target first installs what it needs into .venv.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: install demo test test-compile test-slow lint

install: .venv/.finback

demo: .venv/.finback
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(PYTEST) -m "not slow and not compile"

test-compile: .venv/.test
	$(PYTEST) -m compile

test-slow: .venv/.test
	$(BIN)/python -m pytest -m slow

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.finback: pyproject.toml | $(BIN)/python
	scripts/install-torch.sh $(BIN)/python
	$(PIP) --editable .
	touch $@

# A GPU build of torch has brought its own Triton, on ROCm under another package name.
.venv/.test: .venv/.finback
	$(PIP) --editable ".[test]"
	$(BIN)/python -c "import triton" 2>/dev/null || $(PIP) "triton==3.6.*"
	touch $@

.venv/.lint: .venv/.finback
	$(PIP) --editable ".[lint]"
	touch $@
