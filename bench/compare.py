"""Times kvattn beside its peers and the machine's ceilings, and checks every answer."""

import argparse
import contextlib
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

from bench.contest import OURS, ContestError, Process, Result, Row, Setup, run_row
from bench.table import summary, table

USUAL = ("f16", "q8_0", "q4_0")
OTHERS = ("f32", "bf16", "q5_1", "q5_0", "q4_1", "iq4_nl", "q8_0/q4_0")
TURBO = ("turbo4a", "turbo3a", "turbo2", "q8_0/turbo3a")
LLAMA = ("llama-prefill", "llama-decode")
MLA = ("mla-prefill", "mla-decode", "mla128-decode")
MODELS = [
    f"{model}-{step}" for model in ("small", "phi3", "qwen") for step in ("prefill", "decode")
]
SWEEP_KEYS = (1024, 4096, 16384, 65536)


def sections(setup: Setup) -> dict[str, list[Row]]:
    turbo = TURBO if setup.turbo else ()
    return {
        "matrix": [Row(preset, USUAL) for preset in (*LLAMA, "llama-verify", *MODELS)],
        "formats": [
            Row(preset, ("f16", "q4_0", *OTHERS, *turbo), with_ik=False) for preset in LLAMA
        ],
        "shapes": [
            Row("encoder", ("f32", "f16", "bf16"), with_ik=False),
            *(Row(preset, USUAL, with_ik=False) for preset in MLA),
        ],
        "sweep": [Row(preset, USUAL, keys) for preset in LLAMA for keys in SWEEP_KEYS],
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("--ggml", type=Path, required=True, help="upstream's libggml.so")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's libggml.so")
    parser.add_argument("--turbo", type=Path, help="the turbo fork's libggml.so")
    parser.add_argument("--torch", type=Path, help="a Python interpreter that has PyTorch")
    parser.add_argument("--without-ggml", action="store_true", help="skip its slow attention")
    parser.add_argument("--vulkan", type=int, metavar="DEVICE", help="against ggml's Vulkan")
    names = ("matrix", "formats", "shapes", "sweep")
    parser.add_argument("--sections", nargs="+", choices=names, default=names)
    parser.add_argument("--presets", nargs="+", help="run just these, and no section")
    parser.add_argument("--formats", nargs="+", default=USUAL, help="for --presets")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    build = Path(__file__).parent.parent / "build"
    parser.add_argument("--build", type=Path, default=build, help="kvattn's build directory")
    parser.add_argument("--output", type=Path, default=build / "bench", help="a directory")
    options = parser.parse_args()
    if options.rounds < 1 or options.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    if options.vulkan is not None and (options.ik or options.torch or options.turbo):
        parser.error("with --vulkan, the only peer is --ggml")
    for path in (options.ggml, options.ik, options.turbo, options.torch):
        if path is not None and not path.is_file():
            parser.error(f"{path} is not a file")
    return options


def run_section(setup: Setup, name: str, rows: list[Row], machine: Process) -> list[Result]:
    if name == "sweep" and setup.ik:  # ggml would take minutes, to lie along the axis
        setup = replace(setup, without_ggml=True)
    results = []
    for number, row in enumerate(rows, 1):
        print(f"{name}: {row.preset}, row {number} of {len(rows)}", file=sys.stderr)
        results += run_row(setup, row, machine)
    return results


def compare(options: argparse.Namespace) -> list[Result]:
    """Rewrites the files after each section, so that an interrupted run keeps what it has."""
    setup = Setup(**{name: getattr(options, name) for name in Setup.__dataclass_fields__})
    chosen = {name: sections(setup)[name] for name in options.sections}
    if options.presets:
        chosen = {"chosen": [Row(preset, options.formats) for preset in options.presets]}
    options.output.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        machine = Process(setup.program(), stack)
        report = machine.introduction | {"threads": setup.threads}
        text = "{processor}; {instruction_set}; threads: {threads}\n".format(**report)
        everything = []
        for name, rows in chosen.items():
            results = run_section(setup, name, rows, machine)
            everything += results
            report[name] = [asdict(result) for result in results]
            (options.output / "results.json").write_text(json.dumps(report, indent=2))
            if name == "sweep":
                from bench.plots import plot  # only this needs matplotlib

                plot(results, options.output)
            else:
                title = name if setup.vulkan is None else f"{name}, on {results[0].device}"
                text += f"\n## {title}\n\n{table(results)}\n\n{summary(results)}\n"
                (options.output / "results.md").write_text(text)
    print(text)
    return everything


def main() -> None:
    try:
        results = compare(parse_arguments())
    except (ContestError, OSError) as error:
        sys.exit(f"bench.compare: {error}")
    if any(result.contestant == OURS and not result.right for result in results):
        sys.exit("bench.compare: kvattn gave an answer that is out of bounds")


if __name__ == "__main__":
    main()
