PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Balances the two workers at the end, and keeps most of a file's tests, and so its fixtures, in one of them.
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal
# Every process that a test starts would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint types test-fast test-slow gpu-check docs

# Creates the environment, installs, trains the quickstart head and prints its report.
run: $(VENV)/.installed
	$(BIN)/eagle3-mla run quickstart

# Most tests expect a CPU's results and hide the GPU, so those for a GPU run apart, where there is one.
test: lint types
	$(PYTEST)
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		$(BIN)/pytest -q -m '(gpu or kernels) and not slow'; fi

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the editable install, so it reads the folders laid out as the installed package.
types: $(VENV)/.dev-installed
	rm -rf build/types && mkdir -p build/types
	cp -Rp core build/types/eagle3_mla
	cp -Rp model data train serving_eval cli recipes build/types/eagle3_mla/
	cd build/types && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p eagle3_mla

test-fast: $(VENV)/.dev-installed
	$(PYTEST) -m 'not integration and not kernels and not slow and not engines'

test-slow: $(VENV)/.dev-installed
	$(PYTEST) -m slow

docs: $(VENV)/.installed
	$(BIN)/python -m eagle3_mla.recipe.docs_page > docs/recipes.md

# Installs nothing and needs no network: it uses .venv if there is one, else the Python at hand.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check

# pytest is for gpu-check, which must not need a network.
$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("eagle3-mla needs Python 3.11 or newer: try make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e . pytest
	touch $@

$(VENV)/.dev-installed: $(VENV)/.installed
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# Checks that need an environment of their own.
include $(wildcard make/*.mk)
