# Short names for the usual commands. The build itself is CMake's; see CMakePresets.json.
#
#   make             build the library, the plug-in and the command; installs nothing
#   make run         show attention over a 32,768-token cache in four formats
#   make demo        run a real model in llama.cpp; takes LLAMA_CPP=directory and MODEL=file
#   make test        all tests; test-core needs no downloads, and test-hosts is the rest
#   make lint        clang-format, clang-tidy, ruff and mypy
#   make setup       install the Debian packages that `make` needs

JOBS ?= $(shell nproc)
PYTHON ?= python3
VENV := build/venv
BUILD_PACKAGES := g++ cmake libcli11-dev libfmt-dev nlohmann-json3-dev
TEST_PACKAGES := libgtest-dev libgmock-dev
SOURCES = $(shell find bench cli examples harness include integrations src tests \
                       -name '*.h' -o -name '*.hpp' -o -name '*.c' -o -name '*.cpp')
# Through the environment, so that the shell never reads a path as a command.
override LLAMA_CPP := $(value LLAMA_CPP)
override MODEL := $(value MODEL)
export LLAMA_CPP MODEL

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all setup run demo test test-core test-hosts configure-tests lint format clean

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

test: test-core test-hosts

configure-tests:
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	@cmake --preset test --log-level=WARNING $(CMAKE_OPTIONS)

test-core: configure-tests
	@cmake --build build --parallel $(JOBS)
	ctest --preset test --parallel $(JOBS)

test-hosts: setup all $(VENV)/installed
	$(VENV)/bin/python -m pytest

lint: configure-tests $(VENV)/installed
	@scripts/install-packages clang-format clang-tidy libomp-dev
	@clang-format --dry-run --Werror $(SOURCES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	@printf '%s\n' $(filter %.c %.cpp,$(SOURCES)) | xargs -n 1 -P $(JOBS) clang-tidy -p build --quiet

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
