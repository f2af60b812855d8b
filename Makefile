# Each target sets up all that it needs, in .venv and build.
PYTHON ?= python3
BIN := .venv/bin
# Python compiles a module when it is first imported, and most of those installed never are.
INSTALL := $(BIN)/pip install -qq --no-compile
unexport PYTHONDONTWRITEBYTECODE
CXX_FILES := $(shell find csrc tests -name '*.cc' -o -name '*.h')
# clang-tidy reads the C++ that differs from this commit; `make tidy` reads it all.
TIDY_BASE ?= HEAD~1

# The torch that `make wheel` builds for.
TORCH ?= 2.13.0
SECONDS ?= 600
SANITIZED_TESTS := tests/device tests/ops tests/stablehlo tests/graph tests/runtime tests/faults \
  tests/export tests/hardware
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# An engine's pins conflict with ours, so it has an environment of its own. vLLM's sees this one.
VLLM := build/vllm
TITAN := build/torchtitan
# So does this one. With Triton or bitsandbytes installed, other libraries would take other paths.
LIBRARIES := build/cuda-libraries
ISOLATED := scripts/without-telemetry --isolate
comma := ,

.PHONY: demo serve test test-engines test-engines-quick test-vllm test-torchtitan test-slow test-hardware test-upstream asan tsan fuzz hunt wheel test-wheel lint \
  lint-sources tidy tidy-changed pytest format conformance bench bench-ddp bench-dlrm bench-scaling bench-plan costs \
  bench-decoding bench-accuracy bench-serving test-cuda-libraries settling build clean

# The packages install while the C++ compiles. A bare -j leaves ninja to choose its own parallelism.
together = @$(MAKE) --no-print-directory -j

demo:
	$(together) .venv/built .venv/with-demo
	$(BIN)/python examples/fine_tune.py
	@# A host that cannot confine a script gets no plan, and the demo has still worked.
	-$(BIN)/torch-pjrt plan --max-chips 1 --html build/plan.html examples/fine_tune.py

serve: $(VLLM)/installed
	scripts/without-telemetry $(VLLM)/bin/vllm serve $(MODEL) --host 127.0.0.1 $(ARGS)

test:
	$(together) .venv/built lint-sources
	$(together) tidy-changed pytest test-engines-quick

pytest: .venv/built .venv/with-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-engines-quick: $(VLLM)/installed $(LIBRARIES)/installed
	$(ISOLATED) $(VLLM)/bin/python -m pytest -p no:cacheprovider tests/engines/vllm
	$(ISOLATED) $(LIBRARIES)/bin/python -m pytest -p no:cacheprovider tests/engines/cuda_libraries

test-engines: test-vllm test-torchtitan test-cuda-libraries

test-cuda-libraries: $(LIBRARIES)/installed
	$(ISOLATED) $(LIBRARIES)/bin/python -m pytest -n 2 -m '' tests/engines/cuda_libraries $(ARGS)

test-torchtitan: $(TITAN)/installed .venv/built .venv/with-dev
	$(ISOLATED) $(BIN)/pytest -m '' tests/engines/titan $(ARGS)

test-vllm: $(VLLM)/installed
	$(BIN)/hf download --quiet $(MODEL) --include '*.json' --include '*.safetensors'
	$(ISOLATED) $(VLLM)/bin/python -m pytest -n 2 --dist loadscope -m '' tests/engines/vllm $(ARGS)

test-slow: build
	$(BIN)/pytest -n 2 -m slow $(ARGS)

test-hardware: build
	$(BIN)/python -m tests.hardware -n 2 $(or $(ARGS),tests/device tests/faults tests/models)

test-upstream: build
	$(BIN)/python -m tests.upstream $(ARGS)

# The folder, the sanitizers and the targets. With no build type, nothing is optimised.
sanitized = PATH="$(CURDIR)/$(BIN):$$PATH" && cmake -S . -B build/$(1) -G Ninja \
  -DTORCH_PJRT_SANITIZE=$(2) -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" && ninja -C build/$(1) $(3)
in_scratch = scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT &&

asan: build
	$(call sanitized,asan,address$(comma)undefined)
	$(in_scratch) build/asan/tests/native/native_threads build/asan/tests/native/libfake_plugin.so $$scratch 10
	SANITIZED_BUILD="$(CURDIR)/build/asan" PYTHONPATH="$(CURDIR)/tests/sanitized" \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0:malloc_context_size=0 \
	  $(BIN)/pytest -n 2 --capture=sys $(or $(ARGS),$(SANITIZED_TESTS))

tsan: .venv/tools
	$(call sanitized,tsan,thread,native_threads fake_plugin)
	$(in_scratch) TSAN_OPTIONS=halt_on_error=1 setarch -R build/tsan/tests/native/native_threads \
	  build/tsan/tests/native/libfake_plugin.so $$scratch 60

fuzz: build
	$(INSTALL) atheris
	$(call sanitized,asan,address$(comma)undefined,native_fuzz)
	$(in_scratch) { build/asan/tests/native/native_fuzz $$scratch $(SECONDS) & \
	  $(BIN)/python -m tests.fuzz $(SECONDS) && wait $$!; }

hunt: build
	$(BIN)/python -m tests.hunter $(SECONDS) $(ARGS)

wheel:
	PYTHON=$(PYTHON) scripts/build-wheel $(TORCH)

test-wheel: wheel
	scripts/test-wheel $(TORCH)

conformance: build
	$(BIN)/python -m tests.conformance $(ARGS)

settling: build
	$(BIN)/python -m tests.conformance.settling $(ARGS)

bench: build
	$(BIN)/python -m benchmarks $(if $(XLA_PYTHON),--xla-python "$(XLA_PYTHON)") $(ARGS)

bench-ddp: build
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --master-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.ddp

bench-dlrm: build
	$(BIN)/python -m benchmarks.dlrm $(ARGS)

bench-scaling: build
	$(BIN)/python -m benchmarks.scaling

bench-decoding: build
	$(BIN)/python -m benchmarks.decoding qwen
	$(BIN)/python -m benchmarks.decoding depth

bench-accuracy: build
	$(BIN)/python -m benchmarks.accuracy docs/losses.svg

bench-serving: $(VLLM)/installed
	$(BIN)/hf download --quiet $(MODEL) --include '*.json' --include '*.safetensors'
	$(VLLM)/bin/python -m pip install -qq gguf
	$(ISOLATED) $(VLLM)/bin/python -m benchmarks.serving.throughput $(ARGS)
	$(ISOLATED) $(VLLM)/bin/python -m benchmarks.serving.steps
	$(BIN)/python -m benchmarks.flex

bench-plan: build
	$(BIN)/python -m benchmarks.published
	$(BIN)/python -m benchmarks.calibrated

costs: build
	$(BIN)/python -m benchmarks.tpu_costs $(ARGS)

lint:
	$(together) lint-sources tidy-changed

lint-sources: .venv/with-dev
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# Beside the tests, it takes the time in which they wait.
TIDY = nice xargs -r -n 1 -P $$(nproc) $(BIN)/clang-tidy --quiet -p build/tidy

# It holds a compile command for each file, and nothing is built there.
build/tidy/compile_commands.json: .venv/tools CMakeLists.txt $(CXX_FILES)
	PATH="$(CURDIR)/$(BIN):$$PATH" cmake --log-level=ERROR -S . -B build/tidy -G Ninja \
	  -DTORCH_PJRT_FAST_BUILD=OFF -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	@touch $@

tidy-changed: build/tidy/compile_commands.json .venv/with-dev
	git diff --name-only --diff-filter=d $(TIDY_BASE) -- 'csrc/*.cc' | $(TIDY)

tidy: build/tidy/compile_commands.json .venv/with-dev
	find csrc -name '*.cc' | $(TIDY)

format: .venv/with-dev
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

build:
	$(together) .venv/built .venv/with-dev

.venv/built: .venv/tools CMakeLists.txt $(CXX_FILES)
	@echo "Compiling the C++, which takes some minutes the first time."
	$(INSTALL) --no-build-isolation --no-deps -C build-dir=build/cmake -e .
	@touch $@

site_packages = $$($(1)/bin/python -c "import site; print(site.getsitepackages()[0])")

$(TITAN)/installed: scripts/install-engine $(CXX_FILES) $(shell find torch_pjrt -name '*.py')
	$(PYTHON) -m venv $(TITAN)
	$(TITAN)/bin/python scripts/install-engine torchtitan
	@touch $@

$(VLLM)/installed $(LIBRARIES)/installed: build/%/installed: scripts/install-engine \
  | .venv/built .venv/with-dev
	$(PYTHON) -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$(call site_packages,.venv)')" \
	  >"$(call site_packages,$(@D))/project.pth"
	$(@D)/bin/python scripts/install-engine $*
	@touch $@

# What the package and one of its extras require, without building the package.
.venv/with-%: .venv/tools
	$(INSTALL) --no-build-isolation --only-deps ".[$*]"
	@touch $@

from_pyproject = $$($(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))$(1))")

# What the build itself needs.
.venv/tools: pyproject.toml
	@echo "Installing PyTorch and the build tools."
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip
	@$(INSTALL) cmake ninja $(call from_pyproject,['build-system']['requires'])
	@touch $@

clean:
	rm -rf .venv build
