"""A report as one HTML page that needs no other file."""

import base64
import io
from pathlib import Path

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvattn._advise import wording
from kvattn._advise.intervals import Interval
from kvattn._advise.report import Report

_MIB = 2**20
_BLUE, _ORANGE, _GREY = "#2563a8", "#d1600f", "#6b7280"


def _axes(x_label: str, y_label: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")
    return figure, axes


def _image(figure: Figure) -> str:
    data = io.BytesIO()
    figure.savefig(data, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(data.getvalue()).decode()


def _error_bars(axes: Axes, places: list[float], spans: list[Interval], colour: str) -> None:
    axes.vlines(places, [s[0] for s in spans], [s[1] for s in spans], colour, linewidth=1)


def label_points(figure: Figure, axes: Axes, points: list[tuple[float, float, str]]) -> None:
    """Puts each name beside its point, or a little higher or lower if another is there."""
    figure.draw_without_rendering()
    taken = [
        axes.annotate("o", point[:2], ha="center", va="center", alpha=0).get_window_extent()
        for point in points
    ]
    for x, y, name in points:
        label = axes.annotate(
            name, (x, y), (7, 0), textcoords="offset points", fontsize=8, va="center"
        )
        for across, up in ((7, 0), (-7, 0), (6, 9), (6, -9), (-6, 9), (-6, -9), (7, 0)):
            label.xyann = (across, up)
            label.set_horizontalalignment("left" if across > 0 else "right")
            if not label.get_window_extent().count_overlaps(taken):
                break
        taken.append(label.get_window_extent())


def _quality_plot(report: Report) -> str:
    figure, axes = _axes(
        f"Cache at {report.context:,} tokens (MiB)",
        "KL divergence from f16, mean of prose and recall",
        5.5,
    )
    points: list[tuple[float, float, str]] = []
    for choices, style, colour, label in (
        (report.pairs, "o", _BLUE, "K/V pair"),
        ([report.plan], "D", _ORANGE, "Per-layer plan"),
    ):
        # f16 is the reference, and its 0 has no place on a logarithmic axis.
        shown = [one for one in choices if one.quality.overall > 0]
        sizes = [one.context_bytes / _MIB for one in shown]
        divergences = [one.quality.overall for one in shown]
        axes.plot(sizes, divergences, style, color=colour, label=label, markersize=4)
        _error_bars(axes, sizes, [one.quality.overall_interval for one in shown], colour)
        points += zip(sizes, divergences, map(wording.name_of, shown), strict=True)
    axes.axvline(
        report.budget_bytes / _MIB,
        color=_GREY,
        linestyle="--",
        linewidth=1,
        label="Budget",
        zorder=1,
    )
    axes.set_yscale("log")
    axes.margins(x=0.14)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    label_points(figure, axes, points)
    return _image(figure)


def _sensitivity_plot(report: Report) -> str:
    figure, axes = _axes("Layer", "KL divergence with only it in q4_0", 3.6)
    layers = report.layers
    for shift, colour, label, found in (
        (-0.2, _BLUE, "K", [(one.key, one.key_interval) for one in layers]),
        (0.2, _ORANGE, "V", [(one.value, one.value_interval) for one in layers]),
    ):
        places = [one.layer + shift for one in layers]
        axes.bar(places, [kl for kl, _ in found], 0.4, color=colour, label=label)
        _error_bars(axes, places, [interval for _, interval in found], "black")
    axes.locator_params(axis="x", integer=True)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return _image(figure)


def render(report: Report) -> str:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        source
    )
    return template.render(
        report=report,
        wording=wording,
        quality_plot=_quality_plot(report),
        sensitivity_plot=_sensitivity_plot(report),
    )
