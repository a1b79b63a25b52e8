"""Speed and workspace against the length of the context."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from bench.contest import Result

LINE_STYLES = {"kvattn": "o-", "ik": "s--", "ggml": "^:"}
PRESETS = {"llama-prefill": "Prefill, 512 queries", "llama-decode": "Decode, 1 query"}

Measure = Callable[[Result], float]


def draw(axes: Axes, results: Sequence[Result], measure: Measure) -> None:
    formats = list(dict.fromkeys(result.format for result in results))
    for name, style in LINE_STYLES.items():
        for index, pair in enumerate(formats):
            line = [r for r in results if (r.contestant, r.format) == (name, pair) and r.right]
            if line:
                points = ([r.keys for r in line], [measure(r) for r in line])
                axes.plot(*points, style, color=f"C{index}", markersize=4, label=f"{name} {pair}")
    lengths = sorted({result.keys for result in results})
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{keys:,}" for keys in lengths])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("keys")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)


def save(results: Sequence[Result], measure: Measure, label: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for index, (preset, title) in enumerate(PRESETS.items()):
        axes = figure.add_subplot(1, len(PRESETS), index + 1, title=title, ylabel=label)
        draw(axes, [result for result in results if result.preset == preset], measure)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)


def plot(results: Sequence[Result], directory: Path) -> None:
    def key_rate(result: Result) -> float:
        return result.keys / result.seconds / 1e3

    def mebibytes(result: Result) -> float:
        return (result.workspace_bytes or 0) / 2**20

    save(results, key_rate, "keys per millisecond", directory / "speed.png")
    save(results, mebibytes, "workspace, MiB", directory / "workspace.png")
