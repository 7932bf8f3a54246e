PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile
# pip would compile on one core, and the libraries' own tests too. Like pip, skip what is not valid.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/site-packages/.*/tests?/' .venv/lib || true
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal
# RLlib pins Gymnasium, so the newest one gets a folder of its own.
NEWEST_GYMNASIUM := .venv/gymnasium-newest

# The tests start a hundred processes, and each would compile vecprep's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick types newest-gymnasium gpu kernels compat bench conformance stress install-check api docs

demo: .venv/examples.installed
	$(BIN)/python examples/procgen_ppo.py --out runs/demo-$$(date +%Y%m%d-%H%M%S) $(ARGS)

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory -j 2 newest-gymnasium types docs
	$(PYTEST)

quick: .venv/dev.installed
	$(BIN)/ruff check .
	$(PYTEST) -m "not slow"

types: .venv/dev.installed
	$(BIN)/mypy

# In one process, since two would compile the same kernels at the same time.
newest-gymnasium: .venv/dev.installed
	PYTHONPATH=$(NEWEST_GYMNASIUM) $(BIN)/pytest -q tests/wrappers tests/envs vecprep/wrappers

# With the Python at hand, since a GPU machine has its own torch.
gpu:
	$(PYTHON) -m checks.gpu $(ARGS)

kernels: .venv/dev.installed
	$(BIN)/python -m checks.kernels $(ARGS)

compat:
	$(PYTHON) -m checks.compat $(ARGS)

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks --write
	$(BIN)/python -m benchmarks.host --write
	PYTHONPATH=$(NEWEST_GYMNASIUM) $(BIN)/python -m benchmarks newest

conformance: .venv/dev.installed
	$(BIN)/python -m checks.conformance

stress: .venv/dev.installed
	$(BIN)/python -m checks.stress
	$(BIN)/python -m checks.fuzz

install-check: .venv/dev.installed
	$(BIN)/python -m checks.install $(ARGS)

api: .venv/dev.installed
	$(BIN)/python docs/api_page.py

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/examples.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) -c constraints.txt -e '.[examples]'
	$(COMPILE)
	touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) -c constraints.txt -e '.[dev]'
	$(COMPILE)
	$(PIP) --compile --upgrade --no-deps --target $(NEWEST_GYMNASIUM) gymnasium
	touch $@
