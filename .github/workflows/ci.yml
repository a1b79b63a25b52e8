name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux-x86-64:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run --all

  linux-arm:
    runs-on: ubuntu-24.04-arm
    container: debian:12
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: scripts/install-packages make
      - run: make test-core
      - run: build/bin/kvattn info

  macos-arm:
    runs-on: macos-26
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - name: Build
        run: make setup all
      - run: make test-core
      - name: Test the command
        run: make build/venv/installed && build/venv/bin/python -m pytest tests/test_command.py
      # Since Xcode 26 it is a download of its own, which a runner may lack.
      - name: Find Metal's compiler
        run: xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: make check-metal
      # A hosted runner's GPU is paravirtual, and may lack what the kernels need.
      - run: make gpu-check GPU_OPTIONAL=1
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: gpu-report
          path: build/gpu-report.md
      - name: Run llama.cpp with the plug-in
        run: make demo
