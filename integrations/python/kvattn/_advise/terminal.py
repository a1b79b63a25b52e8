"""A report as plain text."""

import textwrap
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from kvattn._advise import wording
from kvattn._advise.report import Report


def printable(text: str) -> str:
    """A name could hold the terminal's control codes."""
    return "".join(c if c.isprintable() else "?" for c in text)


def paragraph(text: str) -> str:
    return textwrap.fill(printable(text), 100)


def table(rows: Iterable[Sequence[str]], headings: Sequence[str]) -> str:
    alignment = ("left", *["right"] * (len(headings) - 1))
    return tabulate(rows, headings, disable_numparse=True, colalign=alignment)


def render(report: Report) -> str:
    rows = [wording.cells(report, choice) for choice in wording.rows(report)]
    blocks = [paragraph(report.model), table(rows, wording.HEADINGS), paragraph(wording.NOISE)]
    blocks += (
        paragraph(say(report)) for say in (wording.method, wording.sensitive_layers, wording.budget)
    )
    for advice in wording.advice(report):
        blocks.append(f"{advice.title}\n{paragraph(advice.summary)}")
        blocks.append(textwrap.indent(advice.code, "    "))
    return "\n\n".join(filter(None, blocks))
