# Short names for the usual commands. The build itself is CMake's; see CMakePresets.json.
#
#   make             build the library, the plug-in and the command for this processor; installs
#                    nothing. With INSTRUCTION_SETS=all, for every processor of its architecture
#   make run         show attention over a 32,768-token cache in four formats
#   make demo        run a real model in llama.cpp; takes LLAMA_CPP=directory and MODEL=file
#   make gpu         also build the module for this machine's GPU; takes CUDA=sm_89 or HIP=gfx1100
#   make vulkan      the same as `make`, with a glslc that knows cooperative matrices
#   make gpu-check   check and time each GPU backend, and write a report; takes DEVICE=number,
#                    TIME_LIMIT=seconds, LLAMA_CPP and MODEL; with GPU_OPTIONAL=1, having no GPU is
#                    no failure
#   make gpu-bundle  pack that check for another machine, in build/kvattn-gpu-bundle.tar.gz
#   make check-metal compile the Metal kernels with Xcode's compiler
#   make emulated    build the plug-in and the command over the GPU emulator, in build/emulated
#   make wheel       build the Python package, in build/dist
#   make install     build for every processor, and install; takes PREFIX=directory
#   make bench       measure the table in docs/performance.md, and rewrite it; takes IK=libggml.so
#   make test        the tests that run natively: test-core, -samples, -install, -hosts and -python
#   make test-all    also test-sanitizers, -emulated, -gpu, -vulkan, -modules, -macos, -cuda-host and
#                    -current-host
#   make test-cuda-host  the plug-in in llama.cpp's CUDA backend, over the emulator; takes GGML=a ggml
#                    or llama.cpp source tree, to build with kvattn in place of the current one
#   make test-full   the same, with every case under qemu, SIMDe, the GPU emulator and lavapipe, and
#                    with the AArch64 kernels optimised as in a release; takes hours
#   make test-kernels  just the CPU kernels for this processor
#   make fuzz        fuzz the C API; takes MINUTES=number
#   make soak        keep llama-server busy with 500 requests; takes LLAMA_CPP
#   make lint        clang-format, clang-tidy, ruff, mypy and actionlint; `make format` formats
#   make setup       install the Debian or Homebrew packages that `make` needs

JOBS ?= $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
PYTHON ?= python3
PREFIX ?= /usr/local
MINUTES ?= 20
INSTRUCTION_SETS ?= native
VENV := build/venv
BUILD_PACKAGES := g++ cmake ninja-build libcli11-dev libfmt-dev nlohmann-json3-dev glslc libvulkan-dev
ifeq ($(shell uname -s),Darwin)
BUILD_PACKAGES += python3  # Apple's is too old for the scripts
endif
TEST_PACKAGES := libgtest-dev libgmock-dev ccache
EMULATOR_PACKAGES := libboost-context-dev
EMULATION_PACKAGES := $(EMULATOR_PACKAGES) qemu-user libsimde-dev g++-aarch64-linux-gnu
VULKAN_PACKAGES := mesa-vulkan-drivers vulkan-validationlayers
HIP_PACKAGES := clang-19 lld-19 clang-tools-19 libamdhip64-dev
BUNDLE_PACKAGES := binutils libvulkan1 libegl1 libxext6
SANITIZER_PACKAGES := clang libclang-rt-dev llvm
# From version 22, clang-tidy does not go through system headers, where half its time went.
LINT_PACKAGES := clang-format clang-tidy-22 libomp-22-dev libclang-rt-22-dev
PIP_OPTIONS := --quiet --disable-pip-version-check
NATIVE_TIERS := core samples install hosts python
FURTHER_TIERS := sanitizers emulated gpu vulkan modules macos cuda-host current-host
TIERS := $(NATIVE_TIERS) $(FURTHER_TIERS)
NO_GPU_STATUS := 77
CUDA ?= $(if $(wildcard /dev/nvidiactl),native)
HIP ?= $(if $(wildcard /dev/kfd),native)
SOURCES = $(shell find bench cli common examples harness include integrations src tests \
                       -name '*.h' -o -name '*.hpp' -o -name '*.c' -o -name '*.cpp' \
                       -o -name '*.mm' -o -name '*.cu' -o -name '*.hip')
# Those that only the AArch64 build compiles.
ARM_SOURCES := isa/(neon|dotprod|i8mm)|vulkan/absent
# Unrolling the kernels takes longer than running them under qemu.
ARM_FLAGS := -DNDEBUG $(if $(KVATTN_EVERY_CASE),-O3,-O2 -DKVATTN_UNTUNED)
# clang's analyzer looks into included sources only if the main file has this name in its path.
LINTED := build/lint/UnifiedSource
TIDY := run-clang-tidy-22 -quiet -j $(JOBS) -checks=-bugprone-suspicious-include
# Through the environment, so that the shell never reads a path as a command.
override LLAMA_CPP := $(value LLAMA_CPP)
override MODEL := $(value MODEL)
override DEVICE := $(value DEVICE)
override PREFIX := $(value PREFIX)
override GGML := $(value GGML)
override IK := $(value IK)
# For new build directories, and looked up late, since a prerequisite may install the programs.
# ccache lets the wheel share the tests' kernels.
NINJA = $$(command -v ninja >/dev/null && echo Ninja)
CCACHE = $$(command -v ccache)
WITH_TOOLS = CMAKE_GENERATOR="$${CMAKE_GENERATOR:-$(NINJA)}" \
             CMAKE_CXX_COMPILER_LAUNCHER="$${CMAKE_CXX_COMPILER_LAUNCHER-$(CCACHE)}"
CMAKE = $(WITH_TOOLS) cmake --log-level=WARNING $(CMAKE_OPTIONS)
CONFIGURE = $(CMAKE) '-DKVATTN_INSTRUCTION_SETS=$(INSTRUCTION_SETS)'
BUILD = cmake --build build --parallel $(JOBS) --target
CTEST = ctest --preset test --parallel $(JOBS) --label-regex
PYTEST = $(VENV)/bin/python -m pytest
export LLAMA_CPP MODEL CUDA HIP DEVICE GPU_OPTIONAL GGML IK TIME_LIMIT
install: export KVATTN_PREFIX := $(PREFIX)
install gpu-bundle $(TIERS:%=test-%): INSTRUCTION_SETS = all

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all setup install run demo gpu vulkan gpu-check gpu-bundle check-metal emulated \
        wheel installed-wheel bench fuzz soak test test-all test-changed test-full test-kernels \
        $(TIERS:%=test-%) $(TIERS:%=tools-%) lint-tools lint format clean

all install:
	@$(CONFIGURE) --preset release || \
	  { echo "On Debian and macOS, 'make setup' installs what is needed: $(BUILD_PACKAGES)" >&2; exit 1; }
	@$(BUILD) products
	$(if $(filter install,$@),cmake --install build --prefix "$$KVATTN_PREFIX")

setup:
	@scripts/install-packages $(BUILD_PACKAGES)

run: setup all
	build/bin/kvattn bench --keys 32768 --queries 128,1 --repeats 3

demo: setup all $(VENV)/installed
	@$(VENV)/bin/python -m scripts.demo $${LLAMA_CPP:+"--llama-cpp=$$LLAMA_CPP"} $${MODEL:+"--model=$$MODEL"}

gpu:
	@[ -n "$$CUDA$$HIP" ] || { echo "No GPU was found; name one, as in CUDA=sm_89 or HIP=gfx1100" >&2; exit 1; }
	@$(CONFIGURE) --preset release "-DKVATTN_CUDA_ARCHITECTURES=$$CUDA" "-DKVATTN_HIP_ARCHITECTURES=$$HIP"
	@$(BUILD) products

vulkan: setup $(VENV)/installed
	@sdk=$$($(VENV)/bin/python -m scripts.vulkan_sdk tools) && \
	  $(CONFIGURE) --preset release -DKVATTN_VULKAN=ON "-DKVATTN_VULKAN_SDK=$$sdk"
	@$(BUILD) products

# Vulkan or Metal is in every build, so a machine with no module to build still has something to check.
gpu-check: setup $(if $(CUDA)$(HIP),gpu,all)
	@$(PYTHON) -m scripts.gpu_check $${DEVICE:+"--device=$$DEVICE"} $${TIME_LIMIT:+"--seconds=$$TIME_LIMIT"} \
	  $${LLAMA_CPP:+"--llama-cpp=$$LLAMA_CPP"} $${MODEL:+"--model=$$MODEL"} || \
	  { status=$$?; [ $$status = $(NO_GPU_STATUS) ] && [ -n "$$GPU_OPTIONAL" ] || exit $$status; }

gpu-bundle: tools-modules
	@nvcc=$$($(VENV)/bin/python -m scripts.nvcc) && sdk=$$($(VENV)/bin/python -m scripts.vulkan_sdk tools) && \
	  $(CONFIGURE) --preset release "-DKVATTN_NVCC=$$nvcc" "-DKVATTN_VULKAN_SDK=$$sdk" \
	  '-DKVATTN_CUDA_ARCHITECTURES=sm_75;sm_80;sm_89;sm_90;sm_120' \
	  '-DKVATTN_HIP_ARCHITECTURES=gfx1030;gfx1100;gfx1201;gfx90a;gfx942'
	@$(BUILD) products
	@$(VENV)/bin/python -m scripts.gpu_bundle

# With the options that the library passes at run time.
check-metal: setup
	@$(CONFIGURE) --preset release
	@$(BUILD) kvattn_describe_kernels
	@rm -rf build/metal && build/bin/kvattn_describe_kernels build/metal
	for source in build/metal/*.metal; do \
	  xcrun metal -std=metal3.2 -fno-fast-math -c "$$source" -o "$$source.air" || exit; \
	done

emulated: tools-gpu
	@$(CONFIGURE) --preset emulated
	@$(BUILD) emulated

# ccache knows the library's objects only by the same compiler name and locale.
wheel: setup $(VENV)/installed
	@scripts/install-packages python3-dev
	@rm -rf build/dist
	@$(WITH_TOOLS) CXX="$${CXX:-c++}" PYTHONCOERCECLOCALE=0 \
	  CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) CMAKE_ARGS='$(CMAKE_OPTIONS)' $(VENV)/bin/pip wheel $(PIP_OPTIONS) \
	  --no-deps --no-build-isolation --config-settings build-dir=build/wheel --wheel-dir build/dist .

installed-wheel: wheel
	@$(VENV)/bin/pip install $(PIP_OPTIONS) --no-deps --force-reinstall build/dist/*.whl

bench: setup all $(VENV)/with-torch installed-wheel
	@$(BUILD) kvattn_contestant
	$(VENV)/bin/python -m bench.manual $${IK:+"--ik=$$IK"}

fuzz: tools-sanitizers
	@$(CMAKE) --preset sanitize
	@cmake --build build/sanitize --parallel $(JOBS) --target kvattn_fuzzer
	@mkdir -p build/corpus
	build/sanitize/bin/kvattn_fuzzer build/corpus -artifact_prefix=build/ -max_len=512 -len_control=0 \
	  -timeout=120 -max_total_time=$$((60 * $(MINUTES)))

soak: setup all $(VENV)/installed
	@$(VENV)/bin/python -m scripts.soak $${LLAMA_CPP:+"--llama-cpp=$$LLAMA_CPP"}

# ---- Tests ----

# A tier whose tools cannot be installed is left out, and named at the end. That is a failure for
# the core, and with REQUIRE_TOOLS=1, as in CI, for any.
test: CHOSEN = $(NATIVE_TIERS)
test-all: CHOSEN = $(TIERS)
test test-all: tools-core
	@skipped=; for tier in $(CHOSEN); do \
	  if $(MAKE) tools-$$tier; then \
	    echo "== test-$$tier, at $$(date +%T)"; $(MAKE) test-$$tier || exit; \
	  else \
	    skipped="$$skipped test-$$tier"; \
	  fi; \
	done; \
	[ -z "$$skipped" ] || { echo "Skipped, since their tools could not be installed:$$skipped"; \
	                        [ -z "$(REQUIRE_TOOLS)" ]; }

# The tools come first, since their versions are among a tier's inputs.
test-changed: $(FURTHER_TIERS:%=tools-%)
	@$(VENV)/bin/python -m scripts.changed_tiers $(FURTHER_TIERS)

test-full:
	KVATTN_EVERY_CASE=1 $(MAKE) test-all

$(TIERS:%=test-%): test-%: tools-%

tools-core:
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)

tools-samples: tools-gpu
	@scripts/install-packages $(VULKAN_PACKAGES)

tools-install: tools-core $(VENV)/installed
	@scripts/install-packages git pkgconf

tools-hosts: tools-gpu tools-vulkan
	@scripts/install-packages git
	@$(VENV)/bin/python -m scripts.conda_forge

tools-python: tools-hosts $(VENV)/with-torch
	@scripts/install-packages python3-dev espeak-ng

tools-sanitizers: tools-core
	@scripts/install-packages $(SANITIZER_PACKAGES) $(VULKAN_PACKAGES)

tools-emulated: tools-core
	@scripts/install-packages $(EMULATION_PACKAGES)

tools-gpu: tools-core
	@scripts/install-packages $(EMULATOR_PACKAGES)

tools-vulkan: tools-core $(VENV)/installed
	@scripts/install-packages $(VULKAN_PACKAGES)
	@$(VENV)/bin/python -m scripts.vulkan_sdk tools >/dev/null
	@$(VENV)/bin/python -m scripts.vulkan_sdk lavapipe >/dev/null

tools-modules: setup $(VENV)/installed
	@scripts/install-packages $(HIP_PACKAGES) $(BUNDLE_PACKAGES)
	@$(VENV)/bin/python -m scripts.nvcc >/dev/null

tools-macos: setup $(VENV)/installed
	@scripts/install-packages googletest
	@$(VENV)/bin/python -m scripts.macos_sdk >/dev/null

tools-cuda-host: tools-gpu $(VENV)/installed
	@scripts/install-packages $(HIP_PACKAGES)
	@$(VENV)/bin/python -m scripts.cuda_hosts

tools-current-host: tools-python
	@$(VENV)/bin/python -m scripts.llama_cpp_python >/dev/null

test-kernels: tools-core
	@$(CONFIGURE) --preset test
	@$(BUILD) kvattn_tests
	$(CTEST) kernels

test-core:
	@$(CONFIGURE) --preset test
	@$(BUILD) all
	$(CTEST) core

# On Debian's lavapipe, with whichever glslc the build has so far.
test-samples:
	@$(CONFIGURE) --preset emulated
	@$(BUILD) kvattn_gpu_sample kvattn_vulkan_tests
	$(CTEST) sample

test-install: setup all
	$(PYTEST) tests/install

test-hosts:
	@$(CONFIGURE) --preset emulated
	@$(BUILD) products emulated kvattn_contestant kvattn_tests kvattn_vulkan_shim
	$(PYTEST) -m 'not current_host' tests/test_*.py tests/llama_cpp

test-python: installed-wheel emulated
	$(PYTEST) -m 'not current_host' tests/python

test-sanitizers:
	@$(CMAKE) --preset sanitize
	@cmake --build build/sanitize --parallel $(JOBS) --target all kvattn_vulkan_tests
	ctest --preset sanitize --parallel $(JOBS)
	@$(CMAKE) --preset threads
	@cmake --build build/threads --parallel $(JOBS) --target kvattn_pool_tests
	ctest --test-dir build/threads --tests-regex core.pool --no-tests=error --output-on-failure

# The instruction sets that an x86-64 machine may lack, and AArch64.
test-emulated:
ifeq ($(shell uname -m),x86_64)
	@$(CONFIGURE) --preset emulated
	@$(BUILD) kvattn_tests kvattn_emulated kvattn_moved
	$(CTEST) emulated
	@$(CMAKE) --preset aarch64 '-DCMAKE_CXX_FLAGS_RELEASE=$(ARM_FLAGS)'
	@cmake --build build/aarch64 --parallel $(JOBS) --target kvattn_tests ggml-kvattn
	ctest --test-dir build/aarch64 --parallel $(JOBS) --label-regex emulated --no-tests=error --output-on-failure
endif

test-gpu:
	@$(CONFIGURE) --preset emulated
	@$(BUILD) kvattn_gpu_tests
	$(CTEST) gpu

test-vulkan:
	@sdk=$$($(VENV)/bin/python -m scripts.vulkan_sdk tools) && \
	  driver=$$($(VENV)/bin/python -m scripts.vulkan_sdk lavapipe) && \
	  $(CONFIGURE) --preset test "-DKVATTN_VULKAN_SDK=$$sdk" "-DKVATTN_LAVAPIPE=$$driver"
	@$(BUILD) kvattn_vulkan_tests
	$(CTEST) vulkan

test-modules: gpu-bundle
	$(PYTEST) tests/gpu

test-macos:
	@sdk=$$($(VENV)/bin/python -m scripts.macos_sdk) && $(CMAKE) --preset macos "-DKVATTN_MACOS_SDK=$$sdk"
	@cmake --build build/macos --parallel $(JOBS) --target products kvattn_contestant
	$(PYTEST) tests/macos

test-cuda-host:
	@$(CONFIGURE) --preset emulated
	@$(BUILD) cuda-host
	$(PYTEST) tests/cuda_host

test-current-host: setup all installed-wheel emulated
	@$(BUILD) kvattn_contestant
	$(PYTEST) -m current_host tests/llama_cpp tests/python

# ---- Linters ----

lint-tools: $(VENV)/with-torch
	@scripts/install-packages python3-dev $(BUILD_PACKAGES) $(TEST_PACKAGES) $(EMULATION_PACKAGES) $(LINT_PACKAGES)

# In build directories of its own, so that it can run beside the tests. clang-tidy leaves out the
# few sources that need Apple's headers.
lint: lint-tools
	@sdk=$$($(VENV)/bin/python -m scripts.vulkan_sdk tools) && \
	  $(CMAKE) --preset emulated -B $(LINTED) \
	  "-DKVATTN_VULKAN_SDK=$$sdk" -DKVATTN_BUILD_PYTHON=ON "-DPython_EXECUTABLE=$$PWD/$(VENV)/bin/python"
	@cmake --build $(LINTED) --parallel $(JOBS) --target kvattn_shaders
	@clang-format --dry-run --Werror $(SOURCES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/python -m scripts.actionlint
	@$(TIDY) -p $(LINTED) '^(?!.*/nanobind/)'
	@$(CMAKE) --preset aarch64 -B build/lint/aarch64
	@$(TIDY) -p build/lint/aarch64 -extra-arg=--target=aarch64-linux-gnu '$(ARM_SOURCES)'

format: $(VENV)/installed
	@scripts/install-packages clang-format
	@clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format

clean:
	rm -rf build

$(VENV)/installed: requirements-dev.txt
	@scripts/install-packages python3-venv ca-certificates
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install $(PIP_OPTIONS) --requirement $<
	@touch $@

$(VENV)/with-torch: requirements-torch.txt $(VENV)/installed
	$(VENV)/bin/pip install $(PIP_OPTIONS) --no-compile --requirement $<
	@touch $@
