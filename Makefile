PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv

PYTHON_VERSION := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
ifeq ($(PYTHON_VERSION),)
$(error PYTHON=$(PYTHON) did not run. Install it, or pass its path as PYTHON)
endif

BIN := $(VENV)/bin
LOCK_FILE := requirements-lock.txt
PIP_INSTALL := $(BIN)/python -m pip install --constraint $(LOCK_FILE)
PYTEST := pytest -n 2 --dist worksteal

.PHONY: train test coverage lint lock install-dev install-box2d install-hooks

train: $(VENV)/.runtime
	$(BIN)/python train.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m $(PYTEST) $(ARGS)

coverage: $(VENV)/.dev
	$(BIN)/coverage erase
	$(BIN)/coverage run -m $(PYTEST) $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage html
	$(BIN)/coverage report

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Does not depend on .dev, whose installation fails while the lock file is out of date.
lock: | $(BIN)/python$(PYTHON_VERSION)
	$(PIP_INSTALL) --quiet uv
	$(BIN)/uv pip compile pyproject.toml requirements.txt --all-extras --universal \
		--python-version $(PYTHON_VERSION) --no-annotate --custom-compile-command "make lock" \
		--quiet --output-file $(LOCK_FILE) $(ARGS)

install-dev: $(VENV)/.dev

# Box2D is built from source. The `swig` launcher from PyPI fails inside pip's isolated build.
install-box2d: $(VENV)/.dev
	$(PIP_INSTALL) swig setuptools
	PATH="$(abspath $(BIN)):$$PATH" $(PIP_INSTALL) --no-build-isolation box2d-py

install-hooks: $(VENV)/.dev
	$(BIN)/pre-commit install

# `python -m venv` would keep the old interpreter of an existing virtual environment.
$(BIN)/python$(PYTHON_VERSION):
	$(if $(wildcard $(VENV)/pyvenv.cfg),$(error VENV=$(VENV) does not use Python $(PYTHON_VERSION). Delete it, or set PYTHON or VENV))
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: requirements.txt $(LOCK_FILE) | $(BIN)/python$(PYTHON_VERSION)
	$(PIP_INSTALL) --requirement requirements.txt
	touch $@

$(VENV)/.dev: $(VENV)/.runtime pyproject.toml
	$(PIP_INSTALL) --editable ".[dev]"
	touch $@
