"""Ollama and llama.cpp's RPC server under `kvattn run`, on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
from kernel_log import assert_plugin_ran

from scripts import conda_forge, llama_cpp_python, plugin
from scripts.server import free_port

PROMPT = "Paris is a large city on the Seine, and many people live there. The capital of France is"
HANG_SECONDS = 300


@contextmanager
def serving(launcher, program, *arguments, log, ready):
    """Until the block ends. `ready` is what it logs as it starts to listen."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            launcher.command(program, *arguments),
            env=launcher.environment(),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
        )
    try:
        deadline = time.monotonic() + HANG_SECONDS
        while ready not in log.read_bytes():
            assert process.poll() is None, log.read_bytes()
            assert time.monotonic() < deadline, log.read_bytes()
            time.sleep(0.1)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("engine", ["llama.cpp's", "its own"])
def test_ollama_answers_on_the_plugin(build, smollm2, tmp_path, engine):
    ollama = conda_forge.install_ollama()
    address = f"127.0.0.1:{free_port()}"
    launcher = plugin.kvattn_run(
        build,
        HOME=str(tmp_path),
        OLLAMA_HOST=address,
        OLLAMA_MODELS=str(tmp_path / "models"),
        OLLAMA_NO_CLOUD="1",
        OLLAMA_FLASH_ATTENTION="1",
        OLLAMA_KV_CACHE_TYPE="q4_0",
        OLLAMA_NEW_ENGINE=str(engine == "its own"),
    )
    (tmp_path / "Modelfile").write_text(f"FROM {smollm2}\n", encoding="utf-8")
    options = {"num_predict": 4, "temperature": 0}
    request = {"model": "smol", "prompt": PROMPT, "raw": True, "stream": False, "options": options}
    log = tmp_path / "log"
    with (
        serving(launcher, ollama, "serve", log=log, ready=b"Listening"),
        requests.Session() as http,
    ):
        create = (ollama, "create", "smol", "-f", tmp_path / "Modelfile")
        subprocess.run(create, env=launcher.environment(), capture_output=True, check=True)
        http.trust_env = False
        reply = http.post(f"http://{address}/api/generate", json=request, timeout=HANG_SECONDS)
    said = log.read_text(encoding="utf-8", errors="replace")
    assert "Paris" in reply.json().get("response", ""), said
    assert ("llama_context: " in said) == (engine == "llama.cpp's")
    assert_plugin_ran(said, "q4_0", "q4_0", engines=("prefill", "decode"))
    assert "tokens stay exact, in 3.9 MiB" in said


RPC_CLIENT = """
import ctypes, json, sys
from pathlib import Path
from scripts.llama_context import Context, Model, llama

_, address, path, prompt = sys.argv
ggml = llama.llama_cpp._lib
ggml.ggml_backend_rpc_add_server.restype = ctypes.c_void_p
ggml.ggml_backend_register(ctypes.c_void_p(ggml.ggml_backend_rpc_add_server(address.encode())))
model = Model(Path(path))
context = Context(model, "q4_0", 256)
tokens = model.tokenize(prompt)
context.decode({0: tokens[:-1]})
print(json.dumps([int(context.decode({0: tokens[-1:]}).argmax()), *model.tokenize(" Paris")]))
"""


@pytest.mark.current_host
def test_the_rpc_server_answers_on_the_plugin(kvattn_run, smollm2, tmp_path):
    """The client runs without the plug-in, and sends every layer to the server."""
    installed = llama_cpp_python.install()
    server, port, log = (
        installed / "llama_cpp" / "lib" / "rpc-server",
        free_port(),
        tmp_path / "log",
    )
    flags = ("--host", "127.0.0.1", "--port", port, "--threads", 2)
    arguments = (f"127.0.0.1:{port}", smollm2, PROMPT)
    path = os.pathsep.join(map(str, (installed, Path(__file__).parents[2])))
    with serving(kvattn_run, server, *flags, log=log, ready=b"transport"):
        client = subprocess.run(
            (sys.executable, "-c", RPC_CLIENT, *arguments),
            env=plugin.STOCK.environment() | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=HANG_SECONDS,
        )
    assert client.returncode == 0, client.stderr
    answer, expected = json.loads(client.stdout)
    assert answer == expected
    said = log.read_text(encoding="utf-8", errors="replace")
    assert_plugin_ran(said, "q4_0", "q4_0", engines=("prefill", "decode"))
    assert "tokens stay exact, in 3.9 MiB" in said
