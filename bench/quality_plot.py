"""Divergence against bytes per token."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.quality_caches import KVATTN, LLAMA_CPP, TRANSFORMERS, Name, Result
from kvattn._advise.page import label_points

SERIES = {
    KVATTN: ("kvattn", "o", "#2563a8"),
    LLAMA_CPP: ("llama.cpp's cache, imitated", "s", "#d1600f"),
    TRANSFORMERS: ("transformers' QuantizedCache", "^", "#3f7d3a"),
}
PANELS = {"Prose": "kl_divergence", "Recall": "recall_kl_divergence"}


def _label(name: Name) -> str:
    if name.owner == TRANSFORMERS:
        return f"{name.format} {name.options.get('nbits', '')}"
    return ",".join([name.format, *(f"{key}={value}" for key, value in name.options.items())])


def save(results: Mapping[str, Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    figure.supxlabel(f"KiB per token, with exact tokens and statistics ({title})", fontsize=10)
    named = [(Name.parse(name), result) for name, result in results.items()]
    labels = []
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (panel, field) in zip(panels, PANELS.items(), strict=True):
        axes.set(title=panel, yscale="log", axisbelow=True, xmargin=0.12)
        axes.tick_params(which="minor", left=False)
        axes.grid(color="#e5e7eb")
        points = []
        for owner, (legend, marker, colour) in SERIES.items():
            own = [
                (result.bytes_per_token / 1024, getattr(result.quality, field), _label(name))
                for name, result in named
                if name.owner == owner
            ]
            if own:
                sizes, divergences, _ = zip(*own, strict=True)
                axes.plot(sizes, divergences, marker, color=colour, label=legend, markersize=5)
            points += own
        labels.append(points)
    panels[0].set_ylabel("KL divergence from f32 attention")
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=len(SERIES), frameon=False)
    for axes, points in zip(panels, labels, strict=True):
        label_points(figure, axes, points)
    # Text stays text, and ids are fixed, so that the file is small and can be reproduced.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
