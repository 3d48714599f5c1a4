# Every target first installs what it needs into .venv.

PYTHON ?= python3
BIN := .venv/bin
CLIENTS := .venv/clients
NEWEST_TRITON := 3.9
NEWEST := .venv/triton-$(NEWEST_TRITON)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# Many containers set this. Every process that a test starts would then compile finback anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-clients test-compile test-faults test-long test-newest test-slow lint

install: .venv/.finback

demo: .venv/.finback
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(PYTEST) -m "not slow and not clients and not compile and not faults and not long"

# In a network namespace that has only loopback, so the programs can reach nothing else.
test-clients: .venv/.test $(CLIENTS)/.agents $(CLIENTS)/.harness $(CLIENTS)/.sdks
	OMP_NUM_THREADS=1 unshare --map-root-user --net \
		sh -c 'ip link set lo up && $(BIN)/python -m pytest -m clients tests/clients'

test-compile: .venv/.test
	$(PYTEST) -m compile

test-faults: .venv/.test
	$(PYTEST) -m faults

test-long: .venv/.test
	$(PYTEST) -m long

# Each portable kernel runs in the interpreter. Hopper's cannot, so they are compiled.
test-newest: .venv/.test $(NEWEST)/.triton
	PYTHONPATH=$(abspath $(NEWEST)) $(PYTEST) --sample -m "not gpu" \
		tests/ops/test_targets.py tests/ops/test_edges.py tests/ops/test_amd.py \
		-k "(every_kernel and sm_90) or cpu-7- or cpu-129-linear or cpu-65-shared or overrun or same_bits"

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

$(NEWEST)/.triton: | $(BIN)/python
	$(PIP) --no-deps --no-compile --upgrade --target $(NEWEST) "triton==$(NEWEST_TRITON).*"
	touch $@

.venv/.lint: .venv/.finback
	$(PIP) --editable ".[lint]"
	touch $@

$(CLIENTS)/.agents: | $(BIN)/python
	npm install --prefix $(CLIENTS) --no-audit --no-fund \
		@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5
	touch $@

# In an environment of its own, so that its many dependencies cannot move ours.
$(CLIENTS)/.harness: | $(BIN)/python
	$(PYTHON) -m venv $(CLIENTS)/harness
	$(CLIENTS)/harness/bin/pip install --quiet --disable-pip-version-check --no-compile \
		"lm-eval[api]==0.4.13"
	touch $@

$(CLIENTS)/.sdks: | $(BIN)/python
	npm install --prefix $(CLIENTS)/vercel --no-audit --no-fund \
		ai@6.0.347 @ai-sdk/openai@3.0.141 zod@4.6.7
	$(PYTHON) -m venv $(CLIENTS)/openai-agents
	$(CLIENTS)/openai-agents/bin/pip install --quiet --disable-pip-version-check --no-compile \
		"openai-agents==0.30.0"
	touch $@
