LOCOMO ?= ../shared/locomo
BEAM ?= ../shared/BEAM
REALTALK ?= ../shared/REALTALK
SAMPLES ?= ../shared/samples
# A Python that is named has an environment of its own, or an existing .venv would overrule it.
VENV := .venv$(if $(PYTHON),-$(shell "$(PYTHON)" -c 'import platform; print(platform.python_version())'))
BIN := $(VENV)/bin
SUITE := -q -n auto --dist worksteal $(if $(ALL),,--quick)

.PHONY: demo test test-live faults compare lint bench recall survival clean

demo: $(VENV)/.core
	@$(BIN)/turnledger demo

.PHONY: service
service: $(VENV)/.service
	@$(BIN)/python -m examples.service

test: $(VENV)/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest $(SUITE)

# The agent frameworks ask for newer releases of these than we do. So the suite runs with every
# other lower bound, and the tests of these run again where no framework is installed.
RAISED := openai|pydantic|starlette|uvicorn
RAISED_TESTS := tests/application/guard tests/infrastructure/formats tests/infrastructure/llm tests/web

.PHONY: test-lowest
test-lowest: $(VENV)-lowest/.suite $(VENV)-bare/.suite
	PYTHONDONTWRITEBYTECODE= $(VENV)-lowest/bin/pytest $(SUITE)
	PYTHONDONTWRITEBYTECODE= $(VENV)-bare/bin/pytest $(SUITE) $(RAISED_TESTS)

.PHONY: test-install
test-install: $(VENV)/.dev
	$(BIN)/pytest -q -s tests/installing

test-live: $(VENV)/.dev
	$(BIN)/pytest -q -s tests/live

faults: $(VENV)/.dev
	TURNLEDGER_TEST_FAULTS=full $(BIN)/pytest -q -n auto --dist worksteal --show-capture=no \
		tests/faults tests/infrastructure/postgres tests/application/guard/test_soak.py \
		tests/application/api/test_properties.py tests/application/api/test_owning.py \
		tests/application/features/memory/test_privacy.py tests/projections/test_under_load.py \
		tests/application/operations/test_erasure_property.py tests/integrations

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
	rm -rf .venv .venv-* dist

# A target's folder is the environment that it makes.
ifeq ($(shell command -v uv),)
CREATE = "$(or $(PYTHON),python3)" -m venv
PIP = $(@D)/bin/python -m ensurepip >/dev/null && $(@D)/bin/python -m pip install -q
else
CREATE = uv venv -q $(if $(PYTHON),--python "$(PYTHON)")
PIP = uv pip install -q --python $(@D)/bin/python
endif
INSTALL = $(PIP) -c constraints.txt

$(BIN)/python:
	$(CREATE) $(VENV)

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

# Each lower bound as an exact pin, so that a bound which cannot be installed fails.
BOUNDS := grep -oE '"[][a-z0-9-]+>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/'

$(VENV)-lowest/.suite: pyproject.toml Makefile
	rm -rf $(@D) && $(CREATE) $(@D)
	$(BOUNDS) | grep -vE '^($(RAISED))==' >$(@D)/pins.txt
	$(PIP) -c $(@D)/pins.txt -e '.[suite]'
	@touch $@

$(VENV)-bare/.suite: pyproject.toml Makefile
	rm -rf $(@D) && $(CREATE) $(@D)
	$(BOUNDS) >$(@D)/pins.txt
	$(PIP) -c $(@D)/pins.txt -e '.[anthropic,encryption,openai,otel,postgres,testing,web]' \
		hypothesis opentelemetry-sdk playwright pytest-xdist
	@touch $@
