# Every target but gpu-check sets up its own virtual environment.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)

.PHONY: demo test lint compile-check package-check gpu-check

demo: .venv/built
	$(BIN)/python -m benchmarks.demo

test: .venv/dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc tests -regex '.*\.\(h\|cpp\|cuh?\)' | xargs $(BIN)/clang-format --dry-run -Werror

compile-check: .venv/dev
	$(BIN)/python -m tools.compile_check

package-check: .venv/dev
	bash tools/packaging/check.sh

# Offline: it builds against the PyTorch that the machine already has.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tools.gpu_check

# PyTorch comes first, so that the build uses it and does not download a copy of its own.
.venv/torch:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q 'torch>=2.11'
	touch $@

.venv/built: .venv/torch pyproject.toml setup.py CMakeLists.txt $(NATIVE)
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/dev: .venv/torch pyproject.toml setup.py CMakeLists.txt $(NATIVE)
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch .venv/built $@
