"""Measures the table in docs/performance.md in one run, and rewrites it. `make bench` runs this."""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from bench import whole_model
from bench.compare import run_section, sections
from bench.contest import OURS, ContestError, Process, Result, Setup
from bench.table import peer_of
from scripts import llama_cpp_python, models
from scripts.errors import ScriptError

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
TABLE = re.compile(r"(?<=<!-- make bench: begin -->\n).*(?=<!-- make bench: end -->)", re.DOTALL)
HEADINGS = ("Row", "Unit", "kvattn", "% of roofline", "Times llama.cpp", "Times ik_llama.cpp")
THREADS, ROUNDS, MODEL_ROUNDS, DEPTH = 2, 10, 3, 8192

Line = tuple[str, ...]


def listed(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.{0 if number >= 100 else 1}f}" for number in numbers)


def kernel_lines(results: Sequence[Result]) -> Iterator[Line]:
    def lead(ours: Result, name: str) -> str:
        peer = peer_of(results, ours, name)
        if peer is None:
            return "not run"
        return listed([peer.seconds / ours.seconds]) if peer.right else "wrong"

    for preset in dict.fromkeys(result.preset for result in results):
        ours = [r for r in results if (r.preset, r.contestant) == (preset, OURS)]
        if not all(result.right for result in ours):
            raise ContestError(f"kvattn's answer for {preset} is out of bounds")
        yield (
            preset,
            "GB/s" if ours[0].streaming else "GFLOP/s",
            listed(result.speed / 1e9 for result in ours),
            ", ".join(f"{100 * (result.share_of_roofline or 0):.0f}" for result in ours),
            *(", ".join(lead(result, name) for result in ours) for name in ("ggml", "ik")),
        )


def model_lines(contestants: Sequence[whole_model.Contestant]) -> Iterator[Line]:
    def line(step: str, tokens: int, seconds: Callable[[whole_model.Contestant], float]) -> Line:
        ours = [seconds(one) for one in contestants if one.is_ours]
        best = min(seconds(one) for one in contestants if not one.is_ours)
        speeds, leads = listed(tokens / own for own in ours), listed(best / own for own in ours)
        return f"Whole model, {step}", "tokens/s", speeds, "", leads, ""

    yield line("prompt", whole_model.PROMPT_TOKENS, lambda one: one.prompt_seconds)
    yield line("generation", whole_model.NEW_TOKENS, lambda one: one.generation_seconds)


def measure(ik: Path | None) -> str:
    ggml = llama_cpp_python.install() / "llama_cpp" / "lib" / "libggml.so"
    setup = Setup(ROOT / "build", THREADS, ROUNDS, ggml, ik)
    with contextlib.ExitStack() as stack:
        machine = Process(setup.program(), stack)
        results = run_section(setup, "matrix", sections(setup)["matrix"], machine)
    kernels = list(kernel_lines(results))
    print("the whole model", file=sys.stderr)
    ((_, contestants),) = whole_model.contests(models.smollm2(), [DEPTH], [False], MODEL_ROUNDS)

    def ceiling(name: str) -> str:
        return f"{max(result.ceilings.get(name, 0) for result in results) / 1e9:.0f}"

    facts = machine.introduction
    lines = [HEADINGS, ("---",) * len(HEADINGS), *model_lines(contestants), *kernels]
    return (
        f"{facts['processor']}, {facts['instruction_set']}, {THREADS} threads, with llama.cpp from "
        f"llama-cpp-python {llama_cpp_python.VERSION}.\nThe machine's ceilings were "
        f"{ceiling('f32')} GFLOP/s in f32, {ceiling('int16')} in int16, and {ceiling('read')} GB/s "
        "in reading.\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.manual", description=__doc__)
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's libggml.so")
    ik = parser.parse_args().ik
    if ik is not None and not ik.is_file():
        parser.error(f"{ik} is not a file")
    try:
        table = measure(ik)
    except (ContestError, ScriptError, OSError) as error:
        sys.exit(f"bench.manual: {error}")
    print(table)
    page, places = TABLE.subn(lambda _: table, PAGE.read_text(encoding="utf-8"))
    if places == 0:
        sys.exit(f"bench.manual: {PAGE} has lost the comments around its table")
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
