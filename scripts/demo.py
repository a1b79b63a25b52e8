"""Answers a long prompt in an unmodified llama.cpp, with and without the kvattn plug-in."""

import argparse
import platform
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from scripts import conda_forge, models, plugin, texts
from scripts.errors import ScriptError
from scripts.server import Server, reply_text

DOCUMENT = "MPL-2.0"
QUESTION = "What is the name of this license, and what is it about? Answer in one sentence."
REPLY_TOKENS = 64
CACHE_FORMAT = "q8_0"
SERVER_FLAGS = (
    *("--cache-type-k", CACHE_FORMAT, "--cache-type-v", CACHE_FORMAT),
    *("--ctx-size", 8192, "--parallel", 1),
    *("--batch-size", 512),  # progress is reported once per batch
    *("--device", "none"),  # the plug-in takes over attention on the CPU only
)


@dataclass(frozen=True)
class Run:
    """What llama-server measured and logged for one answer."""

    timings: dict[str, float]
    log: str


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.demo", description=__doc__)
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        metavar="DIR",
        help="a llama.cpp checkout, build or installation (default: install conda-forge's)",
    )
    parser.add_argument(
        "--model",
        type=Path,
        metavar="FILE",
        help="a GGUF chat model (default: download SmolLM2-135M-Instruct)",
    )
    parser.add_argument(
        "--build",
        type=Path,
        metavar="DIR",
        default=Path("build"),
        help="kvattn's build directory (default: build)",
    )
    return parser.parse_args()


def find_server(directory: Path) -> Path:
    candidates = [directory / place / "llama-server" for place in (".", "bin", "build/bin")]
    for candidate in candidates:
        if candidate.is_file():
            return candidate.absolute()
    raise ScriptError(f"no llama-server in {directory}; tried {', '.join(map(str, candidates))}")


def check_model(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ScriptError(f"cannot read the model {path}: {error.strerror}") from error
    if magic != b"GGUF":
        raise ScriptError(f"the model {path} is not a GGUF file")


def answer(launcher: plugin.Launcher, program: Path, model: Path, prompt: str) -> Run:
    """Shows the prompt's progress, then the reply as it is written."""
    timings = None
    with (
        Server(launcher, program, "--model", model, *SERVER_FLAGS) as server,
        tqdm(desc="Reading the prompt", unit=" tokens", smoothing=0) as bar,
    ):
        for event in server.chat(prompt, REPLY_TOKENS):
            if progress := event.get("prompt_progress"):
                bar.total = progress["total"]
                bar.update(progress["processed"] - bar.n)
            if text := reply_text(event):
                bar.close()
                print(text, end="", flush=True)
            timings = event.get("timings", timings)
    print()
    if timings is None:
        raise ScriptError("llama-server ended its reply without timings")
    return Run(timings, server.log)


def show_kernels(log: str) -> None:
    kernels = plugin.kernels_in(log)
    if not kernels:
        reason = plugin.unused_reason(log) or "llama-server's log names no kvattn kernel"
        raise ScriptError(f"the plug-in did not run: {reason}")
    print("", *(kernel.line for kernel in kernels), sep="\n")


def show_speeds(runs: dict[str, Run]) -> None:
    print(f"\n{'':22}{'prompt':>8}{'tokens/s':>10}{'reply':>10}{'tokens/s':>10}")
    for label, run in runs.items():
        print(
            "{label:22}{prompt_n:8,}{prompt_per_second:10.1f}"
            "{predicted_n:10,}{predicted_per_second:10.1f}".format(label=label, **run.timings)
        )


def lacks_avx2(log: str) -> bool:
    """Whether llama.cpp listed its x86 features, and AVX2 was not among them."""
    features = re.search(r"system_info:.*", log)
    return platform.machine() == "x86_64" and features is not None and "AVX2 = 1" not in features[0]


def demo(arguments: argparse.Namespace) -> None:
    # Check all that the user gave before anything is downloaded.
    kvattn_run = plugin.kvattn_run(arguments.build)
    prompt = f"{texts.licence(DOCUMENT)}\n\n{QUESTION}"
    if arguments.model:
        check_model(arguments.model)
    program = find_server(
        arguments.llama_cpp or conda_forge.install_llama_cpp(max(conda_forge.BUILDS))
    )
    model = arguments.model or models.smollm2()

    print(f"Program   {program}\nModel     {model}\nKV cache  {CACHE_FORMAT}")
    print(f"Prompt    the whole text of the {DOCUMENT}, then:\n          {QUESTION}")

    print("\n== With the plug-in ==", flush=True)
    ours = answer(kvattn_run, program, model, prompt)
    show_kernels(ours.log)

    print("\n== Without the plug-in ==", flush=True)
    stock = answer(plugin.STOCK, program, model, prompt)

    show_speeds({"With the plug-in": ours, "Without the plug-in": stock})
    if lacks_avx2(stock.log):
        owner = "This" if arguments.llama_cpp else "conda-forge's"
        print(
            f"\n{owner} build of llama.cpp lacks AVX2, so both runs are slower than they need be\n"
            "and the gap between them is not a measure of the plug-in. For a fair comparison,\n"
            "build llama.cpp on this machine and run `make demo LLAMA_CPP=DIR`."
        )


def main() -> None:
    # The server is in its own process group, so leave through the code that stops it.
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, _: sys.exit(128 + number))
    try:
        demo(parse_arguments())
    except ScriptError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
