"""Runs llama-server on a loopback port, and talks to it."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import requests

from scripts.errors import ScriptError
from scripts.plugin import Launcher

_HOST = "127.0.0.1"
_START_SECONDS = 600  # a large model on a slow disk
_STOP_SECONDS = 30


class Server:
    """Inside a `with` block the model is loaded; after it no process is left, and `log` is set."""

    def __init__(self, launcher: Launcher, program: Path, *arguments: object) -> None:
        port = free_port()
        self.log = ""
        self._url = f"http://{_HOST}:{port}"
        self._command = launcher.command(program, *arguments, "--host", _HOST, "--port", port)
        self._environment = launcher.environment()
        self._http = requests.Session()
        self._http.trust_env = False  # a proxy cannot reach our loopback port
        # llama-server offers to keep a connection, yet drops it just after a streamed reply.
        self._http.headers["Connection"] = "close"

    def __enter__(self) -> Self:
        self._log_file = tempfile.TemporaryFile()
        try:
            # Its own process group lets __exit__ reach any children too.
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log_file,
                stderr=self._log_file,
                process_group=0,
            )
        except OSError as error:
            self._log_file.close()
            raise ScriptError(f"cannot start {self._command[0]}: {error.strerror}") from error
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.stop(signal.SIGTERM)
        finally:
            # macOS refuses to signal a group in which only zombies are left.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.log = self._read_log()
            self._log_file.close()

    def stop(self, signal_number: int) -> int:
        """Returns its exit status."""
        self.process.send_signal(signal_number)
        return self.process.wait(_STOP_SECONDS)

    def is_ready(self) -> bool:
        try:
            return self._http.get(f"{self._url}/health", timeout=5).ok
        except requests.RequestException:
            return False

    def post(self, path: str, **request: object) -> Any:
        response = self._http.post(f"{self._url}/{path}", json=request)
        if not response.ok:
            raise _refusal(response.json())
        return response.json()

    def chat(
        self, message: str, max_tokens: int, **options: object
    ) -> Generator[dict[str, Any], None, None]:
        """Streams the events of a greedy reply: prompt progress, then text, then timings.

        Closing the generator cancels the request.
        """
        request = {
            "messages": [{"role": "user", "content": message}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "return_progress": True,
        } | options
        url = f"{self._url}/v1/chat/completions"
        try:
            with self._http.post(url, json=request, stream=True) as response:
                if not response.ok:
                    raise _refusal(response.json())
                for line in response.iter_lines():
                    if line.startswith(b"data: {"):
                        event = json.loads(line.removeprefix(b"data: "))
                        if "error" in event:
                            raise _refusal(event)
                        yield event
        except requests.RequestException as error:
            raise self._failure(f"stopped answering ({error})") from error

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self.is_ready():
            if self.process.poll() is not None:
                raise self._failure(f"exited with status {self.process.returncode} as it started")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {_START_SECONDS} seconds")
            time.sleep(0.1)

    def _read_log(self) -> str:
        # The server shares this file's offset, which pread leaves alone.
        descriptor = self._log_file.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def _failure(self, what: str) -> ScriptError:
        tail = self._read_log().splitlines()[-12:]
        return ScriptError("\n  ".join([f"llama-server {what}; its log ends:", *tail]))


def reply_text(event: dict[str, Any]) -> str:
    """The piece of the reply that an event of `Server.chat` carries, if any."""
    deltas = (choice["delta"] for choice in event.get("choices", ()))
    return "".join(delta.get("reasoning_content") or delta.get("content") or "" for delta in deltas)


def _refusal(body: dict[str, Any]) -> ScriptError:
    return ScriptError(f"llama-server refused the request: {body['error']['message']}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])
