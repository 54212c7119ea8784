PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One more than the cores, since many tests wait for a process.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 12))')
NODE := tests/node
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/pytest -q -n $(WORKERS) --dist worksteal
QUESTION ?= Which version of pandas does constraints.txt pin?
export QUESTION
ASK = $(BIN)/addenda run --read-only "$$QUESTION"

.PHONY: docs replicas approvals sweeps conformance ask tasks crashes stress demo bench compiled test test-slow test-live lint format

demo: $(VENV)/.base
	@$(BIN)/addenda demo

# With the model that is configured, or else with a small one that is downloaded and run here.
ask: $(VENV)/.base
	@if $(BIN)/python -m addenda.frontends._config.has_model; then $(ASK); \
	else $(MAKE) --no-print-directory $(VENV)/.local && $(ASK) --model local:; fi

test: compiled
	$(PYTEST) -m 'not slow and not live and not conformance' $(ARGS)

test-slow: compiled $(if $(shell command -v npm),$(NODE)/node_modules)
	$(PYTEST) -m 'slow and not live and not conformance' $(ARGS)

# With bytecode switched off, each process that a test starts would compile the source again.
compiled: $(VENV)/.dev
	@$(BIN)/python -m compileall -q addenda

# The first run fetches llama.cpp into .live/, and two models (a 3.7 GB download).
test-live: $(VENV)/.dev
	$(BIN)/python -m tests.live.provision
	$(BIN)/pytest -m live tests/live $(ARGS)

# The libraries get an environment of their own, of several gigabytes, as a user's project has.
LIBRARIES ?= .conformance
conformance: compiled $(LIBRARIES)/.installed
	ADDENDA_CONFORMANCE_PYTHON=$(abspath $(LIBRARIES))/bin/python $(PYTEST) -m conformance tests/conformance $(ARGS)

$(LIBRARIES)/.installed: tests/conformance/requirements.txt
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@

approvals crashes replicas stress sweeps: $(VENV)/.dev
	$(BIN)/python -m benchmarks $@

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

tasks: $(VENV)/.bench
	$(BIN)/python -m benchmarks.tasks $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python docs/generate.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(NODE)/node_modules: $(NODE)/package.json
	cd $(NODE) && npm install --silent --no-package-lock --no-audit --no-fund --ignore-scripts \
		&& touch node_modules || { rm -rf node_modules; echo "npm failed, so the Node tests will skip"; }

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("addenda needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

# One stamp for each extra: .dev, and so on.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	@touch $@
