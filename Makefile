PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal
# RLlib pins Gymnasium, so the newest one gets a folder of its own.
NEWEST_GYMNASIUM := .venv/gymnasium-newest

.PHONY: demo test quick gpu compat bench conformance stress install-check docs

demo: .venv/examples.installed
	$(BIN)/python examples/procgen_ppo.py --out runs/demo-$$(date +%Y%m%d-%H%M%S) $(ARGS)

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mkdocs build --strict --quiet
	PYTHONPATH=$(NEWEST_GYMNASIUM) $(PYTEST) tests/wrappers tests/envs vecprep/wrappers
	$(PYTEST)

quick: .venv/dev.installed
	$(BIN)/ruff check .
	$(PYTEST) -m "not slow"

# With the Python at hand, since a GPU machine has its own torch.
gpu:
	$(PYTHON) -m checks.gpu $(ARGS)

compat:
	$(PYTHON) -m checks.compat $(ARGS)

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks --write
	PYTHONPATH=$(NEWEST_GYMNASIUM) $(BIN)/python -m benchmarks newest

conformance: .venv/dev.installed
	$(BIN)/python -m checks.conformance

stress: .venv/dev.installed
	$(BIN)/python -m checks.stress
	$(BIN)/python -m checks.fuzz

install-check: .venv/dev.installed
	$(BIN)/python -m checks.install $(ARGS)

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/examples.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) -c constraints.txt -e '.[examples]'
	touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) -c constraints.txt -e '.[dev]'
	$(PIP) --upgrade --no-deps --target $(NEWEST_GYMNASIUM) gymnasium
	touch $@
