# Short names for the usual commands. The build itself is CMake's; see CMakePresets.json.
#
#   make             build the library, the plug-in and the command; installs nothing
#   make run         show attention over a 32,768-token cache in four formats
#   make demo        run a real model in llama.cpp; takes LLAMA_CPP=directory and MODEL=file
#   make test        all tests; or just test-core, test-emulated (qemu and SIMDe) or test-hosts
#   make lint        clang-format, clang-tidy, ruff and mypy
#   make setup       install the Debian packages that `make` needs

JOBS ?= $(shell nproc)
PYTHON ?= python3
VENV := build/venv
BUILD_PACKAGES := g++ cmake libcli11-dev libfmt-dev nlohmann-json3-dev
TEST_PACKAGES := libgtest-dev libgmock-dev
EMULATION_PACKAGES := qemu-user libsimde-dev g++-aarch64-linux-gnu
SOURCES = $(shell find bench cli examples harness include integrations src tests \
                       -name '*.h' -o -name '*.hpp' -o -name '*.c' -o -name '*.cpp')
ARM_SOURCES = $(patsubst %,src/backends/cpu/isa/%.cpp,neon dotprod i8mm)
# Through the environment, so that the shell never reads a path as a command.
override LLAMA_CPP := $(value LLAMA_CPP)
override MODEL := $(value MODEL)
export LLAMA_CPP MODEL

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all setup run demo test test-core test-emulated test-hosts configure-tests lint format clean

all:
	@cmake --preset release --log-level=WARNING || \
	  { echo "On Debian, 'make setup' installs what is needed: $(BUILD_PACKAGES)" >&2; exit 1; }
	@cmake --build build --parallel $(JOBS) --target products

setup:
	@scripts/install-packages $(BUILD_PACKAGES)

run: setup all
	build/bin/kvattn bench --keys 32768 --queries 128,1 --repeats 3

demo: setup all $(VENV)/installed
	@$(VENV)/bin/python -m scripts.demo $${LLAMA_CPP:+"--llama-cpp=$$LLAMA_CPP"} $${MODEL:+"--model=$$MODEL"}

test: test-core test-emulated test-hosts

configure-tests:
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	@cmake --preset test --log-level=WARNING $(CMAKE_OPTIONS)

test-core: configure-tests
	@cmake --build build --parallel $(JOBS)
	ctest --preset test --parallel $(JOBS) --label-exclude emulated

# The instruction sets that an x86-64 machine may lack, and AArch64.
test-emulated:
ifeq ($(shell uname -m),x86_64)
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(EMULATION_PACKAGES)
	@cmake --preset test --log-level=WARNING -DKVATTN_TEST_EMULATED=ON $(CMAKE_OPTIONS)
	@cmake --build build --parallel $(JOBS) --target kvattn_tests kvattn_emulated
	ctest --preset test --parallel $(JOBS) --label-regex emulated --no-tests=error
	@cmake --preset aarch64 --log-level=WARNING $(CMAKE_OPTIONS)
	@cmake --build build/aarch64 --parallel $(JOBS) --target kvattn_tests ggml-kvattn
	ctest --test-dir build/aarch64 --parallel $(JOBS) --label-regex emulated --no-tests=error --output-on-failure
endif

test-hosts: setup all $(VENV)/installed
	$(VENV)/bin/python -m pytest

lint: configure-tests $(VENV)/installed
	@scripts/install-packages clang-format clang-tidy libomp-dev $(EMULATION_PACKAGES)
	@cmake --preset test --log-level=WARNING -DKVATTN_TEST_EMULATED=ON
	@clang-format --dry-run --Werror $(SOURCES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	@printf '%s\n' $(filter-out $(ARM_SOURCES),$(filter %.c %.cpp,$(SOURCES))) | \
	  xargs -n 1 -P $(JOBS) clang-tidy -p build --quiet
	@cmake --preset aarch64 --log-level=WARNING
	@printf '%s\n' $(ARM_SOURCES) | \
	  xargs -n 1 -P $(JOBS) clang-tidy -p build/aarch64 --quiet --extra-arg=--target=aarch64-linux-gnu

format: $(VENV)/installed
	@clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format

clean:
	rm -rf build

$(VENV)/installed: requirements-dev.txt
	@scripts/install-packages python3-venv ca-certificates
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
