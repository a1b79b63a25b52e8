"""Both ways into a llama.cpp program, and what the user is told when neither is taken."""

import pytest
from kernel_log import assert_plugin_ran

from scripts import plugin

BOTH_ENGINES = ("prefill", "decode")
PROMPT = (
    "The capital of Germany is Berlin. The capital of Italy is Rome. "
    "The capital of Spain is Madrid. The capital of Japan is Tokyo. "
    "The capital of Egypt is Cairo. The capital of France is"
)


@pytest.fixture
def complete(run_llama, smollm2):
    """Continues the prompt, which must go right whoever computes attention, and returns the log."""

    def complete(launcher, *flags):
        task = ("-m", smollm2, "-p", PROMPT, "-n", 5, "--temp", 0, "-no-cnv", "--no-display-prompt")
        result = run_llama(launcher, "llama-completion", *task, *flags)
        assert result.stdout.strip().startswith("Paris. The capital of")
        return result.stderr

    return complete


def test_kvattn_run_works_with_default_flags(complete, kvattn_run):
    assert_plugin_ran(complete(kvattn_run), "f16", "f16", BOTH_ENGINES)


def test_kvattn_run_takes_a_mixed_cache(complete, kvattn_run):
    log = complete(kvattn_run, "-ctk", "q8_0", "-ctv", "q4_0")
    assert_plugin_ran(log, "q8_0", "q4_0", BOTH_ENGINES)


def test_works_as_a_device(complete, build, device_flags):
    log = complete(plugin.as_device(build), *device_flags, "-ctk", "q8_0", "-ctv", "q8_0")
    assert_plugin_ran(log, "q8_0", "q8_0", BOTH_ENGINES)


def test_exact_precision_uses_no_integer_kernel(complete, build):
    exact = plugin.kvattn_run(build, KVATTN_PRECISION="exact")
    log = complete(exact, "-ctk", "q8_0", "-ctv", "q4_0")
    assert_plugin_ran(log, "q8_0", "q4_0", BOTH_ENGINES)
    assert not any(":int" in kernel.line for kernel in plugin.kernels_in(log)), log


def test_flash_attention_off_is_explained(complete, kvattn_run):
    log = complete(kvattn_run, "-fa", "off")
    assert plugin.kernels_in(log) == []
    assert log.count("kvattn: ") == 1, log
    assert "flash attention" in plugin.unused_reason(log)
