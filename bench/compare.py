"""Times the plug-in beside ggml's own attention and the machine's ceilings, in one run."""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

# An idle contestant's OpenMP threads spin for a moment before they sleep.
SETTLE_SECONDS = 0.05


class ContestantError(Exception):
    pass


class Contestant:
    """A process that measures on request. `best` holds its fastest measurement."""

    def __init__(self, command: list[str], stack: contextlib.ExitStack) -> None:
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        self.best = self.read()

    def read(self) -> dict[str, float]:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.startswith("{"):  # peers print notes of their own
                return dict(json.loads(line))
        raise ContestantError(f"{self.process.args!r} ended with status {self.process.wait()}")

    def measure(self) -> None:
        time.sleep(SETTLE_SECONDS)
        print(file=self.process.stdin, flush=True)
        for name, value in self.read().items():
            better = min if name == "seconds" else max
            self.best[name] = better(value, self.best.get(name, value))


@dataclass(frozen=True)
class Result:
    preset: str
    format: str
    contestant: str
    milliseconds: float
    speed: float
    ceiling: float
    unit: str
    error: float

    def __str__(self) -> str:
        return (
            f"{self.preset:<14} {self.format:<12} {self.contestant:<7} {self.milliseconds:9.2f} ms"
            f" {self.speed:7.1f} {self.unit:<7} {self.speed / self.ceiling:5.0%} of"
            f" {self.ceiling:<6.1f} error {self.error:.0e}"
        )


def entrants(options: argparse.Namespace, pair: str) -> dict[str, list[str]]:
    """The arguments of each contestant that has this format."""
    plugin = str(options.build / "lib" / "libggml-kvattn.so")
    if "turbo" in pair and options.turbo is None:
        raise ContestantError(f"{pair} needs --turbo, since only that fork has the type")
    host = options.turbo if "turbo" in pair else options.ggml
    arguments = {"kvattn": ["--library", str(host), "--plugin", plugin]}
    if not options.alone:
        arguments["ggml"] = ["--library", str(host)]
    return arguments


def run_preset(options: argparse.Namespace, preset: str) -> list[Result]:
    program = [str(options.build / "bin" / "kvattn_contestant"), "--threads", str(options.threads)]
    with contextlib.ExitStack() as stack:
        ceilings = Contestant(program, stack)
        contestants = {
            (pair, name): Contestant([*program, "--preset", preset, "--format", pair, *rest], stack)
            for pair in options.formats
            for name, rest in entrants(options, pair).items()
        }
        for round_number in range(1, options.rounds + 1):
            print(f"{preset}: round {round_number} of {options.rounds}", file=sys.stderr)
            for contestant in contestants.values():
                ceilings.measure()
                contestant.measure()
    results = []
    for (pair, name), contestant in contestants.items():
        best = contestant.best
        rate, unit = ("bytes_per_second", "GB/s") if best["streaming"] else ("flops", "GFLOP/s")
        speed, ceiling = best[rate] / 1e9, ceilings.best[rate] / 1e9
        results.append(
            Result(preset, pair, name, best["seconds"] * 1e3, speed, ceiling, unit, best["error"])
        )
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", type=Path, required=True, help="upstream's libggml.so")
    parser.add_argument("--turbo", type=Path, help="the turbo fork's libggml.so")
    parser.add_argument("--presets", nargs="+", default=["llama-prefill", "llama-decode"])
    parser.add_argument("--formats", nargs="+", default=["f16", "q8_0", "q4_0"])
    parser.add_argument("--alone", action="store_true", help="leave out the peers' own attention")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--build", type=Path, default=Path(__file__).parent.parent / "build")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def main() -> None:
    options = parse_arguments()
    results: list[Result] = []
    try:
        for preset in options.presets:
            rows = run_preset(options, preset)
            print(*rows, sep="\n", flush=True)
            results += rows
        if options.json:
            options.json.write_text(json.dumps([asdict(result) for result in results], indent=2))
    except (ContestantError, OSError) as error:
        sys.exit(f"compare.py: {error}")


if __name__ == "__main__":
    main()
