"""The two kinds of llama.cpp that can measure a model. Each run is a process of its own."""

import os
import re
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvattn._advise import AdviceError
from kvattn._advise.text import STEP_TOKENS
from kvattn._formats import split_pair
from kvattn._llama_cpp import program_path

PYTHON_HOST = "python"
_TRIES = 4


class HostError(AdviceError):
    """llama.cpp has failed, for the reason in the message."""

    def __init__(self, log: str, status: int) -> None:
        lines = [line for line in log.splitlines() if not line.startswith("kvattn: ")]
        errors = (line for line in lines if re.search(r"(?i)\berror\b|failed|assert|^\S+ E ", line))
        reason = next(errors, "")
        self.log, self.has_reason = log, bool(reason)
        super().__init__(
            re.sub(r"^[\d.]+ E ", "", reason).strip() or f"it ended with status {status}"
        )


@dataclass(frozen=True)
class Prediction:
    """For the second half of a passage."""

    following: NDArray[np.int32]
    """The token that each row of logits should predict."""
    logits: NDArray[np.float32]
    log: str


class Host(ABC):
    name: str
    server = "llama-server"

    def __init__(self, model: Path, scratch: Path) -> None:
        self.model = model
        self._text, self._result = scratch / "text", scratch / "result"

    @abstractmethod
    def count_tokens(self, text: str) -> int: ...

    @abstractmethod
    def predict(self, text: str, tokens: int, pair: str) -> Prediction:
        """Reads the text's first `tokens`, on kvattn's attention. It must have that many."""

    def _run(self, text: str, *command: object) -> tuple[str, str]:
        """Gives the output and the log."""
        self._text.write_bytes(text.encode())
        self._result.unlink(missing_ok=True)
        done = subprocess.run(
            [str(word) for word in command],
            env=os.environ | {"KVATTN_LOG": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode != 0:
            raise HostError(done.stderr, done.returncode)
        return done.stdout, done.stderr


class Programs(Host):
    """llama-perplexity, which can save its predictions, and llama-tokenize."""

    def __init__(self, model: Path, scratch: Path, perplexity: Path) -> None:
        super().__init__(model, scratch)
        self.name = str(perplexity)
        self._tokenize, server = map(perplexity.with_name, ("llama-tokenize", self.server))
        if not self._tokenize.is_file():
            raise AdviceError(f"there is no llama-tokenize beside {perplexity}; build that too")
        if server.is_file() and shutil.which(self.server) != str(server):
            self.server = str(server)

    def count_tokens(self, text: str) -> int:
        flags = ("--ids", "--no-escape", "--no-parse-special")
        output, _ = self._run(text, self._tokenize, "-m", self.model, "-f", self._text, *flags)
        return len(re.findall(r"\d+", output))

    def predict(self, text: str, tokens: int, pair: str) -> Prediction:
        key, value = split_pair(pair)
        task = ("-m", self.model, "-f", self._text, "--no-escape", "-c", tokens, "--chunks", 1)
        flags = ("-b", STEP_TOKENS, "-ub", STEP_TOKENS, "-fa", "on", "-ctk", key, "-ctv", value)
        output = ("--kl-divergence-base", self._result, "-lv", 4)  # which logs the cache's size
        command = (program_path(), "run", "--", self.name, *task, *flags, *output)
        # Some builds exit without waiting for their log, so a very short run may lose most of it.
        for tries_left in reversed(range(_TRIES)):
            try:
                # It wants text for two passages, though it reads one.
                _, log = self._run("\n".join([text] * 3), *command)
                if "calculating perplexity" in log:
                    break
            except HostError as error:
                if error.has_reason or not tries_left:
                    raise
        if not self._result.exists():
            raise HostError(log, 0)
        return Prediction(*read_saved_logits(self._result), log)


def read_saved_logits(path: Path) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """From llama-perplexity's file of one chunk, which has each row in 16-bit steps."""
    header = np.dtype([("magic", "S8"), ("tokens", "i4"), ("vocabulary", "i4"), ("chunks", "i4")])
    with path.open("rb") as file:
        for magic, tokens, vocabulary, chunks in np.fromfile(file, header, 1).tolist():
            if (magic, chunks) != (b"_logits_", 1):
                break
            following = np.fromfile(file, np.int32, tokens)[tokens // 2 + 1 :]
            codes = ("codes", "u2", (vocabulary + vocabulary % 2,))
            rows = np.fromfile(file, np.dtype([("step", "f4"), ("least", "f4"), codes]))
            if len(rows) == len(following) > 0:
                return following, rows["codes"][:, :vocabulary] * rows["step"][:, None]
    raise AdviceError(
        "llama-perplexity saved predictions that kvattn cannot read; is the temporary folder full?"
    )


class Bindings(Host):
    """llama-cpp-python."""

    name = "llama-cpp-python"

    def _work(self, text: str, *arguments: object) -> tuple[str, str]:
        worker = (sys.executable, "-P", "-m", "kvattn._advise.gguf.worker")
        return self._run(text, *worker, self.model, self._text, *arguments)

    def count_tokens(self, text: str) -> int:
        return int(self._work(text)[0])

    def predict(self, text: str, tokens: int, pair: str) -> Prediction:
        _, log = self._work(text, tokens, pair, self._result)
        with np.load(self._result) as saved:
            return Prediction(saved["following"], saved["logits"], log)


def find_host(choice: str | None, model: Path, scratch: Path) -> Host:
    """`choice` is llama-perplexity, its folder, or PYTHON_HOST. By default, whichever is there."""
    if choice is not None and choice != PYTHON_HOST:
        path = Path(choice).expanduser().absolute()
        places = (path, path / "llama-perplexity", path / "bin" / "llama-perplexity")
        program = next((place for place in places if place.is_file()), None)
        if program is None:
            raise AdviceError(f"there is no llama-perplexity at {choice}")
        return Programs(model, scratch, program)
    if choice is None and (found := shutil.which("llama-perplexity")):
        return Programs(model, scratch, Path(found).absolute())
    if find_spec("llama_cpp") is None:
        raise AdviceError(
            "a GGUF file is measured in llama.cpp: put llama-perplexity on PATH, give its folder "
            "with --llama-cpp, or run `pip install llama-cpp-python`"
        )
    return Bindings(model, scratch)
