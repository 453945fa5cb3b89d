PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow gpu-proofs gpu-check lint lock

install: .venv/.installed

.venv/.installed: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "prefixq needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	@touch $@

demo: install
	@$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --ignore tests/gpu -m "not slow"

test-slow: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --ignore tests/gpu -m slow

# What can be shown of the GPU path without a GPU.
gpu-proofs: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 tests/gpu

# Installs nothing: it takes .venv if there is one, and otherwise the host's own Python.
gpu-check:
	PYTHONPATH=workers $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Resolves pyproject.toml afresh. torch keeps its pin; the packages that only its CUDA build needs are left to it.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet --only-binary :all: $$(grep '^torch==' requirements.lock) -e '.[dev]'
	build/lock/bin/pip freeze --exclude-editable | sed 's/+.*//' | grep -viE '^(nvidia|cuda)' \
		| sed "/^triton/s/$$/; sys_platform == 'linux'/" > requirements.lock

# Passwords for compose.yaml.
.env:
	umask 077; for name in POSTGRES REDIS GRAFANA; do \
		echo "$${name}_PASSWORD=$$($(PYTHON) -c 'import secrets; print(secrets.token_hex(16))')"; done > $@
