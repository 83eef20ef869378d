SHELL := bash
PYTHON ?= python$(shell cat .python-version)
DATA ?= demo
TARGET ?= item
INSTALL_OPTIONS ?= --compile-bytecode
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: report book test test-notebooks lab install export lint lock

report: install
	papermill nbs/05_eval.ipynb -r target "$(TARGET)" -r data "$(DATA)"

# Needs NEXTACTION_DATA. ONLY names notebooks or folders, as in: make book ONLY=nbs/06_compare.ipynb
book: install
	python nbs/book.py $(ONLY)

# Kernels check their indices in tests, and are not compiled for speed, since the data is tiny. Numba's cache knows
# neither that nor that a kernel in another file has changed, so each state of the source has its own.
test: export NUMBA_BOUNDSCHECK = 1
test: export NUMBA_OPT = 1
test: export NUMBA_LOOP_VECTORIZE = 0
test: export NUMBA_CACHE_DIR = $(CURDIR)/.test_cache/numba-$(shell cat $$(grep -rl --include='*.py' core.kernels nextaction | sort) | cksum | cut -d' ' -f1)
test: export JAX_COMPILATION_CACHE_DIR = $(CURDIR)/.test_cache/jax
test: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0
test: export OMP_NUM_THREADS = 1
test: export PYTHONDONTWRITEBYTECODE =
test: install
	$(MAKE) --no-print-directory -j 2 lint test-notebooks
	pytest -n 2 --dist loadfile --no-loadscope-reorder

test-notebooks: install
	python tests/check_exports.py
	nbdev_test --n_workers 2

lab: install
	jupyter lab --ServerApp.root_dir=. nbs/index.ipynb

install: .venv/.installed

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { echo "nextaction needs Python 3.14: set PYTHON."; exit 1; }
	PATH="$${PATH#*:}" $(PYTHON) -m venv --clear .venv

.venv/.installed: .venv/pyvenv.cfg requirements.lock settings.ini pyproject.toml
	.venv/bin/python -m pip install --quiet uv
	uv pip install --quiet $(INSTALL_OPTIONS) --python .venv -r requirements.lock
	uv pip install --quiet --python .venv --no-deps --reinstall --editable .
	touch $@

export: install
	ruff format --quiet .
	nbdev_clean --fname nbs
	nbdev_export

lint: install
	ruff check .
	ruff format --check --quiet .
	mypy

lock: install
	uv pip compile --quiet --upgrade --universal --python-version 3.14 --all-extras --no-header --no-annotate pyproject.toml -o requirements.lock
