"""The plug-in in llama-server, and stopping that server through `kvattn run`."""

import os
import signal

import pytest
from kernel_log import assert_plugin_ran

from scripts import conda_forge, plugin, soak
from scripts.server import Server, reply_text

MIXED_CACHE = ("-ctk", "q8_0", "-ctv", "q4_0")


def assert_answers_on_the_plugin(server):
    with server:
        events = server.chat("What is the capital of France?", max_tokens=10)
        assert "Paris" in "".join(map(reply_text, events))
    assert_plugin_ran(server.log, "q8_0", "q4_0", engines=("prefill", "decode"))


def test_server_answers_through_kvattn_run(llama_bin, smollm2, kvattn_run):
    server = Server(kvattn_run, llama_bin / "llama-server", "-m", smollm2, *MIXED_CACHE)
    assert_answers_on_the_plugin(server)


def test_server_answers_with_the_plugin_as_a_device(llama_bin, smollm2, build, device_flags):
    flags = ("-m", smollm2, *device_flags, *MIXED_CACHE)
    server = Server(plugin.as_device(build), llama_bin / "llama-server", *flags)
    assert_answers_on_the_plugin(server)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)
def test_a_signal_to_kvattn_run_stops_the_server(llama_bin, smollm2, kvattn_run, stop_signal):
    with Server(kvattn_run, llama_bin / "llama-server", "-m", smollm2) as server:
        # llama-server exits with 0 only if it got the signal once and shut down in order.
        assert server.stop(stop_signal) == 0
        assert not server.is_ready()
        with pytest.raises(ProcessLookupError):
            os.killpg(server.process.pid, 0)


def test_a_short_soak(build):
    programs = conda_forge.install_llama_cpp(conda_forge.BUILDS[-1])
    seen, _ = soak.soak(build, programs, requests=20)
    assert seen["requests"] == 20
