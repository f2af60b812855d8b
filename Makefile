# Each target sets up all that it needs, in .venv and build.
PYTHON ?= python3
BIN := .venv/bin
CXX_FILES := $(shell find csrc tests -name '*.cc' -o -name '*.h')
# clang-tidy reads the C++ that differs from this commit; `make tidy` reads it all.
TIDY_BASE ?= HEAD~1

.PHONY: demo test test-slow lint tidy format conformance bench bench-ddp costs build clean

demo: build
	$(BIN)/python examples/fine_tune.py

test: lint
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-slow: build
	$(BIN)/pytest -n 2 -m slow $(ARGS)

conformance: build
	$(BIN)/python -m tests.conformance $(ARGS)

bench: build
	$(BIN)/python -m benchmarks $(if $(XLA_PYTHON),--xla-python "$(XLA_PYTHON)") $(ARGS)

bench-ddp: build
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --master-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.ddp

costs: build
	$(BIN)/python -m benchmarks.tpu_costs $(ARGS)

lint: build
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	git diff --name-only --diff-filter=d $(TIDY_BASE) -- 'csrc/*.cc' | $(TIDY)

TIDY = xargs -r -n 1 -P $$(nproc) $(BIN)/clang-tidy --quiet -p build/cmake

tidy: build
	find csrc -name '*.cc' | $(TIDY)

format: .venv/tools
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

build: .venv/built

.venv/built: .venv/tools CMakeLists.txt $(CXX_FILES)
	$(BIN)/pip install --no-build-isolation -C build-dir=build/cmake -e ".[dev]"
	touch $@

# What the build itself needs, as pyproject.toml lists it.
.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip
	$(BIN)/pip install cmake ninja $$($(BIN)/python -c "import tomllib; \
	  print(*tomllib.load(open('pyproject.toml', 'rb'))['build-system']['requires'])")
	touch $@

clean:
	rm -rf .venv build
