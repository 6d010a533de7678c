PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-postgres lint bench soak docs surface requirements

demo: $(VENV)/.ready
	@PATH="$(abspath $(BIN)):$$PATH" sh examples/pi/demo.sh

test: $(VENV)/.ready
	PATH="$$PATH:$(abspath $(BIN))" $(BIN)/python -m pytest -n 3 --dist loadfile

test-postgres:
	PACKHORSE_TEST_DATABASE=postgresql $(MAKE) test

lint: $(VENV)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --config-file .ci/mypy-windows.ini
	$(BIN)/lint-imports

bench: $(VENV)/.ready
	$(BIN)/python benchmarks/run.py

bench-%: $(VENV)/.ready
	$(BIN)/python benchmarks/$*.py

soak: $(VENV)/.ready
	PACKHORSE_TEST_SEEDS=10000 $(BIN)/python -m pytest -n auto --timeout 0 tests/core/test_simulation.py

docs: $(VENV)/.ready
	$(BIN)/python docs/generate.py

surface: $(VENV)/.ready
	$(BIN)/python -m tests.surface.inventory

requirements:
	$(BIN)/uv pip compile --quiet --no-header --universal --generate-hashes --python-version 3.11 \
		--all-extras --group dev pyproject.toml -o requirements.txt

$(VENV)/.ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --require-hashes -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q src
	touch $@
