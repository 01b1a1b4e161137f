PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=worksteal

.PHONY: install demo lint check test test-gpu benchmark docs/keys.md

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/ray-fair sweep demo
	$(BIN)/ray-fair report demo --out demo_report

docs/keys.md: install
	$(BIN)/ray-fair list keys > $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --num-workers=2

check: lint
	$(PYTEST) -m "not ray"

test: lint
	$(PYTEST) --durations=15

test-gpu: install
	$(BIN)/python -m pytest -p tests.gpu_plugin -m cuda --durations=10 $(ARGS)

benchmark: install
	@$(BIN)/python -m benchmarks.methods $(ARGS)
