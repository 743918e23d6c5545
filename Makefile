# Every target but gpu-check sets up its own virtual environment. CONTRIBUTING.md lists them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Python compiles a module when it is first imported, and most of PyTorch never is.
INSTALL := $(BIN)/python -m pip install -q --no-compile
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
NATIVE := $(shell find csrc -type f)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint docs wheel compile-check triton-check triton-oldest triton-newest \
	arm-check lowest-check newest-check package-check runtime-check gpu-check drivers same-python

demo: $(VENV)/demo
	$(BIN)/python -m benchmarks.demo

quick: $(VENV)/test
	$(PYTEST) @tests/quick.txt

test: $(VENV)/test
	$(PYTEST) --durations 20

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc tests -regex '.*\.\(h\|cpp\|cuh?\)' | xargs $(BIN)/clang-format --dry-run -Werror

docs: $(VENV)/dev
	$(BIN)/python -m sphinx -q --fail-on-warning --fresh-env --conf-dir docs . build/manual
	@echo "The manual starts at build/manual/docs/index.html"

compile-check: $(VENV)/test
	$(BIN)/python -m tools.compile_check

# The programs that run the kernels under sanitizers and QEMU. A test builds any that it lacks.
drivers: $(foreach target,cuda-address cuda-thread baseline avx2 arm,driver-$(target))
driver-%:
	mkdir -p build/host/$*
	$(MAKE) -C build/host/$* -f $(abspath tests/kernels/cuda/Makefile) TARGET=$* driver

arm-check: $(VENV)/test
	@command -v aarch64-linux-gnu-g++ >/dev/null && command -v qemu-aarch64 >/dev/null || \
		{ echo "This target needs Debian's g++-aarch64-linux-gnu and qemu-user, or the like"; false; }
	$(BIN)/python -m pytest -q -s -p no:cacheprovider tests/kernels/arm/check.py

# A sample, with the two ends of the supported range in place of the Triton that PyTorch brought.
triton-check: triton-oldest triton-newest
triton-oldest: RELEASE := triton==3.6.0
triton-newest: RELEASE := triton
triton-oldest triton-newest: $(VENV)/test
	$(INSTALL) --no-deps --upgrade --target $(VENV)/$@ $(RELEASE)
	PYTHONPATH=$(VENV)/$@ $(BIN)/python -m tools.compile_check --scope sample --jobs 1
	PYTHONPATH=$(VENV)/$@ $(BIN)/python -m pytest -q -p no:cacheprovider tests/kernels/triton \
		-m every_triton

# A sample, with the lowest releases that pyproject.toml admits in place of those installed.
# The companions are releases that still run on that NumPy. The sample leaves out what needs
# labels stored by XGBoost, or a UUID written by Arrow, which those releases cannot do.
lowest-check: COMPANIONS := pandas==2.1.4 pytz tzdata ml_dtypes==0.5.0
lowest-check: $(VENV)/test
	rm -rf $(VENV)/lowest
	$(BIN)/python -m tools.requirements lowest >$(VENV)/lowest.txt
	$(INSTALL) --no-deps --only-binary :all: --target $(VENV)/lowest -r $(VENV)/lowest.txt \
		$(COMPANIONS)
	PYTHONPATH=$(abspath $(VENV)/lowest) $(PYTEST) -p no:cacheprovider @tests/lowest.txt

# A sample on Python 3.13, in a new environment, so with the newest releases that pip offers.
NEWEST_PYTHON ?= build/python3.13/bin/python3.13
newest-check: $(filter build/%,$(NEWEST_PYTHON))
	rm -rf build/newest
	DEEPTLF_CUDA=0 $(MAKE) PYTHON=$(NEWEST_PYTHON) VENV=build/newest build/newest/test
	build/newest/bin/python -m deeptlf_kernels
	$(subst $(BIN),build/newest/bin,$(PYTEST)) -p no:cacheprovider @tests/newest.txt

package-check: $(VENV)/dev
	bash tools/packaging/check_kernels.sh $(BIN)

runtime-check: wheel
	bash tools/packaging/check_runtime.sh $(BIN)

# deeptlf-runtime for any Linux with glibc 2.28 or newer, in dist/.
wheel: $(VENV)/dev build/manylinux/bin
	bash tools/packaging/manylinux.sh $(BIN) build/manylinux

# Offline: it builds against the PyTorch that the machine already has.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tools.gpu_check --out build/gpu-check

# PyTorch comes first, so that the build uses it and does not download a copy of its own.
$(VENV)/torch: | same-python
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) 'torch>=2.11'
	touch $@

$(VENV)/built: $(VENV)/torch pyproject.toml setup.py CMakeLists.txt $(NATIVE)
	$(INSTALL) -e .
	$(BIN)/python -c 'from deeptlf_kernels.__main__ import build; print(build())'
	touch $@

$(VENV)/test: $(VENV)/demo
$(VENV)/dev: $(VENV)/test
$(VENV)/demo $(VENV)/test $(VENV)/dev: pyproject.toml | $(VENV)/built
	$(BIN)/python -m tools.requirements $(@F) >$@.txt
	$(INSTALL) -r $@.txt
	touch $@

same-python:
ifneq ($(origin PYTHON),file)
	@test ! -x $(BIN)/python || test "$$($(BIN)/python -V)" = "$$($(PYTHON) -V)" || \
		{ echo "$(VENV) has another Python than $(PYTHON): delete it, or add VENV=FOLDER"; false; }
endif

conda_forge = command -v micromamba >/dev/null || \
	{ echo "This target needs micromamba, to get $(2) from conda-forge$(3)"; false; } && \
	micromamba create -q -y -p $(abspath $(1)) --override-channels -c conda-forge $(2)

build/python3.13/bin/python3.13:
	@$(call conda_forge,build/python3.13,python=3.13,; or set NEWEST_PYTHON)

build/manylinux/bin:
	@$(call conda_forge,build/manylinux,gxx_linux-64=14 sysroot_linux-64=2.28)

build/ccache/bin:
	@$(call conda_forge,build/ccache,ccache)
