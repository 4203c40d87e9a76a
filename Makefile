# Each target makes the environment and builds the native module first, if it has to.

PYTHON ?= python3
VENV ?= .venv
# More options for the build, such as -C cmake.define.KERNELSERVE_WERROR=ON.
BUILD_OPTIONS ?=
# Flags for the command behind a target, as in: make serve ARGS="--port 9000"
ARGS ?=
# The long test targets run their files in this many processes. With 0, pytest runs them itself.
WORKERS ?= 2

BIN := $(abspath $(VENV))/bin
NATIVE := $(shell find native -name '*.cpp' -o -name '*.h')
# The other builds hold a copy of the Python too.
SOURCES := pyproject.toml \
  $(shell find native service client/kernelserve_client -name __pycache__ -prune -o -type f -print)
CONDA := build/onednn-current
INSTALL = $(BIN)/pip install --quiet --no-build-isolation -C build-dir=$(VENV)/build $(BUILD_OPTIONS) -e
export PATH := $(BIN):$(abspath build/tools/bin):$(PATH)
# The tests start hundreds of servers, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve demo test test-torch test-models test-examples test-compatibility test-packaging
.PHONY: test-browser test-deploy test-compose test-arm test-sanitized test-races test-onednn-current
.PHONY: lint format generate bench soak image clean

serve: $(VENV)/.built
	$(BIN)/kernelserve serve $(ARGS)

demo: $(VENV)/.built
	$(BIN)/kernelserve demo

test: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

test-torch: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-torch
	$(BIN)/pytest -n $(WORKERS) --suite=torch $(ARGS)

test-models: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-models
	$(BIN)/pytest --suite=models $(ARGS)

test-examples: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-examples
	$(BIN)/pytest --suite=examples $(ARGS)

test-compatibility: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-examples
	$(BIN)/pytest --suite=compatibility $(ARGS)

test-packaging: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-torch
	$(BIN)/pytest --suite=packaging $(ARGS)

test-browser: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-browser
	$(BIN)/pytest --suite=browser $(ARGS)

test-deploy: $(VENV)/.built $(VENV)/.extra-test
	deploy/install-tools.sh build/tools
	$(BIN)/pytest --suite=deploy $(ARGS)

test-compose: image
	tests/deploy/guest.sh build/guest
	$(BIN)/pytest --suite=compose $(ARGS)

test-arm: $(VENV)/.built $(VENV)/.extra-test
	deploy/install-tools.sh build/tools
	tests/deploy/arm.sh build/arm
	$(BIN)/pytest --suite=arm $(ARGS)

test-sanitized: build/sanitized/.built $(VENV)/.extra-test $(VENV)/.extra-torch
	.ci/sanitized test sanitized -n $(WORKERS) $(ARGS)

test-races: build/races/.built $(VENV)/.extra-test
	.ci/sanitized test races -n $(WORKERS) $(ARGS)

test-onednn-current: $(CONDA)/.built
	$(CONDA)/bin/python -c 'from kernelserve import _native; print(_native.info())'
	$(CONDA)/bin/python -m pytest -n $(WORKERS) --suite=onednn-current $(ARGS)

lint: $(VENV)/.built $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.extra-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

generate: $(VENV)/.built $(VENV)/.extra-lint
	$(BIN)/python -m codegen

bench: $(VENV)/.built $(VENV)/.extra-models
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.built
	$(BIN)/python -m benchmarks.soak $(ARGS)

image: $(VENV)/.built $(VENV)/.extra-test
	deploy/install-tools.sh build/tools
	docker/build.sh
	$(BIN)/pytest --suite=image

clean:
	rm -rf build $(VENV)

# The build tools stay in the environment, so that a rebuild compiles only what changed.
$(VENV)/.tools: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import tomllib; requires = tomllib.load(open('$<', 'rb'))['build-system']['requires']; \
	  print(*requires, 'cmake', 'ninja', sep='\n')" > $(VENV)/build-requirements.txt
	$(BIN)/pip install --quiet -r $(VENV)/build-requirements.txt
	touch $@

$(VENV)/.built: $(VENV)/.tools $(NATIVE) native/CMakeLists.txt native/onednn.cmake
	$(INSTALL) .
	touch $@

.PRECIOUS: $(VENV)/.extra-%
$(VENV)/.extra-%: $(VENV)/.tools
	$(INSTALL) '.[$*]'
	touch $@

build/sanitized/.built build/races/.built: build/%/.built: $(VENV)/.built $(SOURCES) .ci/sanitized
	.ci/sanitized build $*
	touch $@

# conda-forge's current oneDNN, with its Python and its compiler.
$(CONDA)/.created:
	micromamba create --yes --quiet --prefix $(abspath $(CONDA)) --channel conda-forge \
	  python=3.11 pip cxx-compiler 'onednn=*=omp*'
	touch $@

# -O1 compiles in a third of the time. The development build checks for uninitialised values, where
# the optimiser can tell more.
$(CONDA)/.built: $(CONDA)/.created $(SOURCES)
	micromamba run --prefix $(abspath $(CONDA)) $(abspath $(CONDA))/bin/python -m pip install --quiet \
	  '.[test,torch]' -C cmake.define.KERNELSERVE_ONEDNN_ROOT=$(abspath $(CONDA)) \
	  -C cmake.define.KERNELSERVE_WERROR=ON \
	  -C 'cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG -Wno-error=maybe-uninitialized'
	touch $@
