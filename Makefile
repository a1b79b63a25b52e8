# Short names for the usual commands. The build itself is CMake's; see CMakePresets.json.
#
#   make             build the library, the plug-in and the command; installs nothing
#   make run         show attention over a 32,768-token cache in four formats
#   make demo        run a real model in llama.cpp; takes LLAMA_CPP=directory and MODEL=file
#   make gpu         also build the module for this machine's GPU; takes CUDA=sm_89 or HIP=gfx1100
#   make vulkan      the same as `make`, with a glslc that knows cooperative matrices
#   make gpu-check   check and time each GPU backend, and write a report; takes DEVICE=number,
#                    LLAMA_CPP and MODEL too; with GPU_OPTIONAL=1, having no GPU is no failure
#   make check-metal compile the Metal kernels with Xcode's compiler
#   make emulated    build the plug-in and the command over the GPU emulator, in build/emulated
#   make wheel       build the Python package, in build/dist
#   make install     install what `make` builds; takes PREFIX=directory
#   make test        all tests, less those whose tools cannot be installed, which it names; or just
#                    test-core, test-sanitizers, test-emulated (qemu and SIMDe), test-gpu (the
#                    emulator), test-vulkan (lavapipe), test-modules (the GPU compilers), test-macos
#                    (a cross build), test-install, test-hosts or test-python
#   make test-full   the same, with every case under qemu, SIMDe, the GPU emulator and lavapipe, and
#                    with the AArch64 kernels optimised as in a release; takes hours
#   make fuzz        fuzz the C API; takes MINUTES=number
#   make soak        keep llama-server busy with 500 requests; takes LLAMA_CPP
#   make lint        clang-format, clang-tidy, ruff, mypy and actionlint; `make format` formats
#   make setup       install the Debian or Homebrew packages that `make` needs

JOBS ?= $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
PYTHON ?= python3
PREFIX ?= /usr/local
MINUTES ?= 20
VENV := build/venv
BUILD_PACKAGES := g++ cmake libcli11-dev libfmt-dev nlohmann-json3-dev glslc libvulkan-dev
ifeq ($(shell uname -s),Darwin)
BUILD_PACKAGES += python3  # Apple's is too old for the scripts
endif
TEST_PACKAGES := libgtest-dev libgmock-dev
EMULATION_PACKAGES := qemu-user libsimde-dev g++-aarch64-linux-gnu libboost-context-dev
VULKAN_PACKAGES := mesa-vulkan-drivers vulkan-validationlayers
HIP_PACKAGES := clang-19 lld-19 clang-tools-19 libamdhip64-dev
SANITIZER_PACKAGES := clang libclang-rt-dev llvm
# From version 22, clang-tidy does not go through system headers, where half its time went.
LINT_PACKAGES := clang-format clang-tidy-22 libomp-22-dev libclang-rt-22-dev
PIP_OPTIONS := --quiet --disable-pip-version-check
OPTIONAL_TESTS := install sanitizers emulated gpu vulkan modules macos hosts python
NO_GPU_STATUS := 77
CUDA ?= $(if $(wildcard /dev/nvidiactl),native)
HIP ?= $(if $(wildcard /dev/kfd),native)
SOURCES = $(shell find bench cli common examples harness include integrations src tests \
                       -name '*.h' -o -name '*.hpp' -o -name '*.c' -o -name '*.cpp' \
                       -o -name '*.mm' -o -name '*.metal' -o -name '*.cu' -o -name '*.hip')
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
# The same objects are built more than once: for the tests, for the wheel and as a dependency.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
endif
export LLAMA_CPP MODEL CUDA HIP DEVICE GPU_OPTIONAL
install: export KVATTN_PREFIX := $(PREFIX)

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all setup install run demo gpu vulkan gpu-check check-metal emulated wheel fuzz soak test \
        test-full test-core $(OPTIONAL_TESTS:%=test-%) $(OPTIONAL_TESTS:%=tools-%) configure-tests \
        configure-emulated lint-tools lint format clean

all:
	@cmake --preset release --log-level=WARNING || \
	  { echo "On Debian and macOS, 'make setup' installs what is needed: $(BUILD_PACKAGES)" >&2; exit 1; }
	@cmake --build build --parallel $(JOBS) --target products

setup:
	@scripts/install-packages $(BUILD_PACKAGES)

install: all
	cmake --install build --prefix "$$KVATTN_PREFIX"

run: setup all
	build/bin/kvattn bench --keys 32768 --queries 128,1 --repeats 3

demo: setup all $(VENV)/installed
	@$(VENV)/bin/python -m scripts.demo $${LLAMA_CPP:+"--llama-cpp=$$LLAMA_CPP"} $${MODEL:+"--model=$$MODEL"}

gpu:
	@[ -n "$$CUDA$$HIP" ] || { echo "No GPU was found; name one, as in CUDA=sm_89 or HIP=gfx1100" >&2; exit 1; }
	@cmake --preset release --log-level=WARNING \
	  "-DKVATTN_CUDA_ARCHITECTURES=$$CUDA" "-DKVATTN_HIP_ARCHITECTURES=$$HIP"
	@cmake --build build --parallel $(JOBS) --target products

vulkan: setup $(VENV)/installed
	@sdk=$$($(VENV)/bin/python -m scripts.vulkan_sdk tools) && \
	  cmake --preset release --log-level=WARNING "-DKVATTN_VULKAN_SDK=$$sdk"
	@cmake --build build --parallel $(JOBS) --target products

# Vulkan or Metal is in every build, so a machine with no module to build still has something to check.
gpu-check: setup $(if $(CUDA)$(HIP),gpu,all)
	@$(PYTHON) -m scripts.gpu_check $${DEVICE:+"--device=$$DEVICE"} \
	  $${LLAMA_CPP:+"--llama-cpp=$$LLAMA_CPP"} $${MODEL:+"--model=$$MODEL"} || \
	  { status=$$?; [ $$status = $(NO_GPU_STATUS) ] && [ -n "$$GPU_OPTIONAL" ] || exit $$status; }

# With the options that the library passes at run time.
check-metal: setup
	@cmake --preset release --log-level=WARNING
	xcrun metal -std=metal3.0 -fno-fast-math -Wall -c build/src/backends/metal/built/kvattn.metal \
	  -o build/kvattn.air

emulated: configure-emulated
	@cmake --build build --parallel $(JOBS) --target emulated

# With REQUIRE_TOOLS=1, as in CI, tools that cannot be installed are a failure.
test: test-core
	@skipped=; for part in $(OPTIONAL_TESTS); do \
	  if $(MAKE) tools-$$part; then \
	    echo "== test-$$part, at $$(date +%T)"; $(MAKE) test-$$part || exit; \
	  else \
	    skipped="$$skipped test-$$part"; \
	  fi; \
	done; \
	[ -z "$$skipped" ] || { echo "Skipped, since their tools could not be installed:$$skipped"; \
	                        [ -z "$(REQUIRE_TOOLS)" ]; }

$(OPTIONAL_TESTS:%=test-%): test-%: tools-%

tools-install: $(VENV)/installed
	@scripts/install-packages git pkgconf

tools-sanitizers:
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(SANITIZER_PACKAGES) $(VULKAN_PACKAGES)

tools-emulated tools-gpu:
	@scripts/install-packages $(EMULATION_PACKAGES)

tools-vulkan: $(VENV)/installed
	@scripts/install-packages $(VULKAN_PACKAGES)
	@$(VENV)/bin/python -m scripts.vulkan_sdk tools >/dev/null
	@$(VENV)/bin/python -m scripts.vulkan_sdk lavapipe >/dev/null

tools-modules: $(VENV)/installed
	@scripts/install-packages $(HIP_PACKAGES)
	@$(VENV)/bin/python -m scripts.nvcc >/dev/null

tools-macos: $(VENV)/installed
	@scripts/install-packages googletest
	@$(VENV)/bin/python -m scripts.macos_sdk >/dev/null

tools-hosts: tools-gpu tools-vulkan
	@$(VENV)/bin/python -m scripts.conda_forge
	@$(VENV)/bin/python -m scripts.llama_cpp_python >/dev/null

tools-python: tools-hosts $(VENV)/with-torch
	@scripts/install-packages python3-dev

test-full:
	KVATTN_EVERY_CASE=1 $(MAKE) test

configure-tests:
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	@cmake --preset test --log-level=WARNING $(CMAKE_OPTIONS)

configure-emulated:
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(EMULATION_PACKAGES)
	@cmake --preset test --log-level=WARNING -DKVATTN_TEST_EMULATED=ON $(CMAKE_OPTIONS)

test-core: configure-tests
	@cmake --build build --parallel $(JOBS)
	ctest --preset test --parallel $(JOBS) --label-exclude 'emulated|gpu|vulkan'

test-install: setup all
	$(VENV)/bin/python -m pytest tests/install

test-sanitizers:
	@cmake --preset sanitize --log-level=WARNING $(CMAKE_OPTIONS)
	@cmake --build build/sanitize --parallel $(JOBS) --target all kvattn_vulkan_tests
	ctest --preset sanitize --parallel $(JOBS)
	@cmake --preset threads --log-level=WARNING $(CMAKE_OPTIONS)
	@cmake --build build/threads --parallel $(JOBS) --target kvattn_pool_tests
	ctest --test-dir build/threads --tests-regex '^pool$$' --no-tests=error --output-on-failure

fuzz: tools-sanitizers
	@cmake --preset sanitize --log-level=WARNING
	@cmake --build build/sanitize --parallel $(JOBS) --target kvattn_fuzzer
	@mkdir -p build/corpus
	build/sanitize/bin/kvattn_fuzzer build/corpus -artifact_prefix=build/ -max_len=512 -len_control=0 \
	  -timeout=120 -max_total_time=$$((60 * $(MINUTES)))

soak: setup all $(VENV)/installed
	@$(VENV)/bin/python -m scripts.soak $${LLAMA_CPP:+"--llama-cpp=$$LLAMA_CPP"}

# The instruction sets that an x86-64 machine may lack, and AArch64.
test-emulated: configure-emulated
ifeq ($(shell uname -m),x86_64)
	@cmake --build build --parallel $(JOBS) --target kvattn_tests kvattn_emulated
	ctest --preset test --parallel $(JOBS) --label-regex emulated --no-tests=error
	@cmake --preset aarch64 --log-level=WARNING '-DCMAKE_CXX_FLAGS_RELEASE=$(ARM_FLAGS)' $(CMAKE_OPTIONS)
	@cmake --build build/aarch64 --parallel $(JOBS) --target kvattn_tests ggml-kvattn
	ctest --test-dir build/aarch64 --parallel $(JOBS) --label-regex emulated --no-tests=error --output-on-failure
endif

test-gpu: configure-emulated
	@cmake --build build --parallel $(JOBS) --target kvattn_gpu_tests
	ctest --preset test --parallel $(JOBS) --label-regex gpu --no-tests=error

# First on Debian's driver, with whichever glslc the build has so far; then with recent ones.
test-vulkan: configure-tests
	@cmake --build build --parallel $(JOBS) --target kvattn_vulkan_tests
	ctest --preset test --tests-regex vulkan.system --no-tests=error
	@sdk=$$($(VENV)/bin/python -m scripts.vulkan_sdk tools) && \
	  driver=$$($(VENV)/bin/python -m scripts.vulkan_sdk lavapipe) && \
	  cmake --preset test --log-level=WARNING "-DKVATTN_VULKAN_SDK=$$sdk" "-DKVATTN_LAVAPIPE=$$driver"
	@cmake --build build --parallel $(JOBS) --target kvattn_vulkan_tests
	ctest --preset test --parallel $(JOBS) --label-regex vulkan --exclude-regex system --no-tests=error

test-modules: setup
	@nvcc=$$($(VENV)/bin/python -m scripts.nvcc) && \
	  cmake --preset release --log-level=WARNING "-DKVATTN_NVCC=$$nvcc" \
	  '-DKVATTN_CUDA_ARCHITECTURES=sm_75;sm_80;sm_89;sm_90;sm_120' \
	  '-DKVATTN_HIP_ARCHITECTURES=gfx1030;gfx1100;gfx1201;gfx90a;gfx942'
	@cmake --build build --parallel $(JOBS) --target products
	$(VENV)/bin/python -m pytest tests/gpu

test-macos: setup
	@sdk=$$($(VENV)/bin/python -m scripts.macos_sdk) && \
	  cmake --preset macos --log-level=WARNING "-DKVATTN_MACOS_SDK=$$sdk" $(CMAKE_OPTIONS)
	@cmake --build build/macos --parallel $(JOBS) --target products
	$(VENV)/bin/python -m pytest tests/macos

test-hosts: setup all emulated
	@cmake --build build --parallel $(JOBS) --target kvattn_vulkan_shim
	$(VENV)/bin/python -m pytest tests/test_*.py tests/llama_cpp

# ccache knows the library's objects only by the same compiler name and locale.
wheel: setup $(VENV)/installed
	@scripts/install-packages python3-dev
	@rm -rf build/dist
	CXX="$${CXX:-c++}" PYTHONCOERCECLOCALE=0 CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	  CMAKE_ARGS='$(CMAKE_OPTIONS)' $(VENV)/bin/pip wheel $(PIP_OPTIONS) --no-deps \
	  --no-build-isolation --config-settings build-dir=build/wheel --wheel-dir build/dist .

test-python: wheel emulated
	$(VENV)/bin/pip install $(PIP_OPTIONS) --no-deps --force-reinstall build/dist/*.whl
	$(VENV)/bin/python -m pytest tests/python

lint-tools: $(VENV)/with-torch
	@scripts/install-packages python3-dev $(BUILD_PACKAGES) $(TEST_PACKAGES) $(EMULATION_PACKAGES) $(LINT_PACKAGES)

# In build directories of its own, so that it can run beside the tests. clang-tidy leaves out the
# few sources that need Apple's headers.
lint: lint-tools
	@sdk=$$($(VENV)/bin/python -m scripts.vulkan_sdk tools) && \
	  cmake --preset test -B $(LINTED) --log-level=WARNING -DKVATTN_TEST_EMULATED=ON \
	  "-DKVATTN_VULKAN_SDK=$$sdk" -DKVATTN_BUILD_PYTHON=ON "-DPython_EXECUTABLE=$$PWD/$(VENV)/bin/python"
	@cmake --build $(LINTED) --parallel $(JOBS) --target kvattn_shaders
	@clang-format --dry-run --Werror $(SOURCES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/python -m scripts.actionlint
	@$(TIDY) -p $(LINTED) '^(?!.*/nanobind/)'
	@cmake --preset aarch64 -B build/lint/aarch64 --log-level=WARNING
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
