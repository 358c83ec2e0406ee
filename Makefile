PYTHON ?= python3
LOCOMO ?= ../shared/locomo
BEAM ?= ../shared/BEAM
REALTALK ?= ../shared/REALTALK
SAMPLES ?= ../shared/samples
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-live faults compare lint bench recall survival clean

demo: $(VENV)/.core
	@$(BIN)/turnledger demo

.PHONY: service
service: $(VENV)/.service
	@$(BIN)/python -m examples.service

test: $(VENV)/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --dist worksteal

test-live: $(VENV)/.dev
	$(BIN)/pytest -q -s tests/live

faults: $(VENV)/.dev
	TURNLEDGER_TEST_FAULTS=full $(BIN)/pytest -q -n auto --dist worksteal --show-capture=no \
		tests/faults tests/infrastructure/postgres tests/application/guard/test_soak.py \
		tests/application/api/test_properties.py

compare: $(VENV)/.dev
	@$(BIN)/python -m benchmarks.faults

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	PYTHONPATH=tests $(BIN)/python -m support.with_postgres $(BIN)/python -m benchmarks.peers
	PYTHONPATH=tests $(BIN)/python -m benchmarks.postgres
	PYTHONPATH=tests $(BIN)/python -m support.with_postgres $(BIN)/python -m benchmarks.neighbours
	PYTHONPATH=tests $(BIN)/python -m support.with_postgres $(BIN)/python -m benchmarks.followers
	$(BIN)/python -m benchmarks.telemetry
	$(BIN)/python -m benchmarks.search
	$(BIN)/python -m benchmarks.million
	PYTHONPATH=tests $(BIN)/python -m benchmarks.tenants
	PYTHONPATH=tests $(BIN)/python -m benchmarks.compacted
	PYTHONPATH=tests $(BIN)/python -m benchmarks.encryption
	$(BIN)/python benchmarks/viewer.py

recall: $(VENV)/.dev
	$(BIN)/python -m benchmarks.recall --hybrid --beam "$(BEAM)" --realtalk "$(REALTALK)" --locomo "$(LOCOMO)"

survival: $(VENV)/.dev
	$(BIN)/python benchmarks/survival.py $(SAMPLES)

clean:
	rm -rf $(VENV) dist

ifeq ($(shell command -v uv),)
CREATE := $(PYTHON) -m venv $(VENV)
INSTALL := $(BIN)/python -m ensurepip >/dev/null && $(BIN)/python -m pip install -q -c constraints.txt
else
CREATE := uv venv -q $(VENV)
INSTALL := uv pip install -q --python $(BIN)/python -c constraints.txt
endif

$(BIN)/python:
	$(CREATE)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

$(VENV)/.service: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[anthropic,postgres,web]' fastapi pyjwt
	@touch $@ $(VENV)/.core

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/.core

$(VENV)/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[bench]'
	@touch $@ $(VENV)/.dev $(VENV)/.core
