"""Proof, from a program's log, that its attention ran in the plug-in."""

from scripts import plugin


def assert_plugin_ran(log, k_format, v_format, engines=("prefill",)):
    kernels = plugin.kernels_in(log)
    assert {(kernel.k_format, kernel.v_format) for kernel in kernels} == {(k_format, v_format)}, log
    assert {kernel.engine for kernel in kernels} >= set(engines), log

    lines = [kernel.line for kernel in kernels]
    assert len(lines) == len(set(lines)), f"a kernel was logged twice:\n{log}"
    assert log.count("kvattn: attention runs on ") == 1, log
    assert plugin.complaints_in(log) == [], log
