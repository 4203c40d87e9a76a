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
NATIVE := $(wildcard native/*/*.cpp native/*/*.h)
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
	$(BIN)/pytest -n $(WORKERS) tests/*/test_*_torch.py $(ARGS)

test-models: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-models
	$(BIN)/pytest tests/models $(ARGS)

test-examples: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-examples
	$(BIN)/pytest -m examples $(ARGS)

test-compatibility: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-examples
	$(BIN)/pytest -m compatibility tests/compatibility $(ARGS)

test-packaging: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-torch
	$(BIN)/pytest -m packaging tests/packaging $(ARGS)

test-browser: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-browser
	$(BIN)/pytest tests/browser $(ARGS)

test-deploy: $(VENV)/.built $(VENV)/.extra-test
	deploy/install-tools.sh build/tools
	$(BIN)/pytest -m deploy tests/deploy $(ARGS)

test-compose: image
	tests/deploy/guest.sh build/guest
	$(BIN)/pytest tests/deploy/check_compose.py $(ARGS)

test-arm: $(VENV)/.built $(VENV)/.extra-test
	deploy/install-tools.sh build/tools
	tests/deploy/arm.sh build/arm
	$(BIN)/pytest tests/deploy/check_arm.py $(ARGS)

test-sanitized: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-torch
	.ci/sanitized memory -n $(WORKERS) $(ARGS)

test-races: $(VENV)/.built $(VENV)/.extra-test
	.ci/sanitized races -n $(WORKERS) $(ARGS)

test-onednn-current:
	.ci/onednn-current -n $(WORKERS) $(ARGS)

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
	$(BIN)/pytest tests/deploy/check_image.py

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
