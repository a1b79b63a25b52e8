"""Keeps llama-server busy on the plug-in, and checks that it stays well.

python -m scripts.soak [--requests 500] [--llama-cpp DIRECTORY]
"""

import argparse
import math
import random
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts import conda_forge, models, plugin, texts
from scripts.errors import ScriptError
from scripts.server import Server

SLOTS = 4
SLOT_TOKENS = 256
MOST_GROWTH = 0.01  # of resident memory, after the first fifth of the requests
# Each slot's client goes round these, from a place of its own.
KINDS = ("new", "reuse", "cancel", "reuse", "restore", "new", "cancel", "reuse", "shift", "restore")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ScriptError(f"the soak failed: {fault}")


@dataclass
class Client:
    server: Server
    slot: int
    seen: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._random = random.Random(self.slot)
        self._words = texts.licence("MPL-2.0").split()
        self._prompt = self._passage(10)

    def request(self, kind: str) -> None:
        if kind == "new":
            self._prompt = self._passage(self._random.randint(3, 30))
        if kind == "restore":
            for action in ("save", "erase", "restore"):
                self.server.post(f"slots/{self.slot}?action={action}", filename=f"{self.slot}.bin")
        message = f"{self._prompt} {self._passage(2)}"
        if kind == "shift":
            message += " and" * (SLOT_TOKENS - 40 - self._count_tokens(message))
        timings = self._read_reply(kind, message)
        self.seen["requests"] += 1
        if timings is None:
            self.seen["cancellations"] += 1
        elif timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"] > SLOT_TOKENS:
            self.seen["context shifts"] += 1
        elif timings["cache_n"] > 0:
            self.seen["restored slots" if kind == "restore" else "reused prompts"] += 1

    def _read_reply(self, kind: str, message: str) -> Any:
        """Gives the timings, or None if it was cancelled."""
        length = {"cancel": 60, "shift": 24}.get(kind, self._random.randint(2, 12))
        options = {"id_slot": self.slot, "ignore_eos": True, "logprobs": True, "top_logprobs": 1}
        events_to_read = self._random.randint(1, 6) if kind == "cancel" else None
        with closing(self.server.chat(message, length, **options)) as events:
            for count, event in enumerate(events, 1):
                for choice in event["choices"]:
                    for token in choice.get("logprobs", {}).get("content", ()):
                        value = token["logprob"]  # JSON has null for NaN
                        _require(value is not None and math.isfinite(value), f"it gave {token}")
                        self.seen["finite tokens"] += 1
                if count == events_to_read:
                    return None
        return event["timings"]

    def _passage(self, words: int) -> str:
        first = self._random.randrange(len(self._words) - words)
        return " ".join(self._words[first : first + words])

    def _count_tokens(self, text: str) -> int:
        return len(self.server.post("tokenize", content=text)["tokens"])


def resident_bytes(server: Server) -> int:
    _require(server.process.poll() is None, "llama-server has gone")
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    fields = dict(line.split(":", 1) for line in status.splitlines())
    return int(fields["VmRSS"].split()[0]) << 10


def soak(build: Path, programs: Path, requests: int) -> tuple[Counter[str], list[int]]:
    """Gives what happened how often, and the resident bytes after each fifth of the requests."""
    flags = ("-m", models.smollm2(), "-ctk", "q8_0", "-ctv", "q4_0", "-np", SLOTS)
    # The host's own store of old prompts would grow to 8 GiB.
    memory = ("-c", SLOTS * SLOT_TOKENS, "--context-shift", "--cache-ram", 0)
    turns = math.ceil(requests / SLOTS / 5)

    def take_turns(client: Client) -> None:
        for _ in range(turns):
            client.request(KINDS[(client.seen["requests"] + 2 * client.slot) % len(KINDS)])

    resident = []
    with tempfile.TemporaryDirectory() as saved, ThreadPoolExecutor(SLOTS) as pool:
        launcher = plugin.kvattn_run(build)
        with Server(
            launcher, programs / "llama-server", *flags, *memory, "--slot-save-path", saved
        ) as server:
            clients = [Client(server, slot) for slot in range(SLOTS)]
            # Buffers become resident as far as the largest batch reaches. So that comes first, and
            # not whenever long prompts happen to meet.
            list(pool.map(lambda client: client.request("shift"), clients))
            for client in clients:
                client.seen.clear()
            for _ in range(5):
                list(pool.map(take_turns, clients))
                resident.append(resident_bytes(server))
            _require(server.stop(signal.SIGTERM) == 0, "llama-server did not stop cleanly")

    kernels = {(kernel.k_format, kernel.v_format) for kernel in plugin.kernels_in(server.log)}
    _require(kernels == {("q8_0", "q4_0")}, f"the plug-in ran {kernels}")
    _require("kvattn: declined" not in server.log, "the plug-in declined a node")
    seen = sum((client.seen for client in clients), Counter[str]())
    for kind in (
        "cancellations",
        "context shifts",
        "restored slots",
        "reused prompts",
        "finite tokens",
    ):
        _require(seen[kind] > 0, f"there were no {kind}")
    return seen, resident


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument(
        "--llama-cpp", type=Path, help="holds llama-server (default: conda-forge's)"
    )
    options = parser.parse_args()
    try:
        programs = options.llama_cpp or conda_forge.install_llama_cpp(conda_forge.BUILDS[-1])
        seen, resident = soak(Path("build"), programs, options.requests)
        print(", ".join(f"{count} {kind}" for kind, count in seen.items()))
        print("Resident MiB after each fifth:", *(f"{size / 2**20:.1f}" for size in resident))
        _require(max(resident) <= resident[0] * (1 + MOST_GROWTH), "resident memory grew")
    except ScriptError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
