# Every target but gpu-check sets up its own virtual environment.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)

.PHONY: demo test lint compile-check triton-check triton-oldest triton-newest lowest-check \
	package-check gpu-check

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

# A sample, with the two ends of the supported range in place of the Triton that PyTorch brought.
triton-check: .venv/dev
	$(MAKE) -j2 --output-sync triton-oldest triton-newest

triton-oldest: RELEASE := triton==3.6.0
triton-newest: RELEASE := triton
triton-oldest triton-newest: .venv/dev
	$(BIN)/python -m pip install -q --no-deps --no-compile --upgrade --target .venv/$@ $(RELEASE)
	PYTHONPATH=.venv/$@ $(BIN)/python -m tools.compile_check --scope sample --jobs 1
	PYTHONPATH=.venv/$@ $(BIN)/python -m pytest -q -p no:cacheprovider tests/kernels/triton -m every_triton

# A sample, with the lowest releases that pyproject.toml admits in place of those installed.
# The companions are releases that still run on that NumPy.
lowest-check: COMPANIONS := pandas==2.1.4 pytz tzdata ml_dtypes==0.5.0
lowest-check: .venv/dev
	rm -rf .venv/lowest
	pins=$$($(BIN)/python -m tools.lowest) && $(BIN)/python -m pip install -q --no-deps \
		--no-compile --only-binary :all: --target .venv/lowest $$pins $(COMPANIONS)
	PYTHONPATH=$(CURDIR)/.venv/lowest $(BIN)/python -m pytest -q -n 2 --dist worksteal \
		@tests/lowest.txt

package-check: .venv/dev
	bash tools/packaging/check.sh

# Offline: it builds against the PyTorch that the machine already has.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tools.gpu_check --out build/gpu-check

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
