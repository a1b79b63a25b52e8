"""A report as plain text."""

import textwrap

from tabulate import tabulate

from kvattn._advise import wording
from kvattn._advise.report import Report


def _paragraph(text: str) -> str:
    # A name could hold the terminal's control codes.
    return textwrap.fill("".join(c if c.isprintable() else "?" for c in text), 100)


def render(report: Report) -> str:
    table = tabulate(
        [wording.cells(report, choice) for choice in wording.rows(report)],
        wording.HEADINGS,
        disable_numparse=True,
        colalign=("left", *["right"] * (len(wording.HEADINGS) - 1)),
    )
    blocks = [_paragraph(report.model), table, _paragraph(wording.NOISE)]
    blocks += (
        _paragraph(say(report))
        for say in (wording.method, wording.sensitive_layers, wording.budget)
    )
    for advice in wording.advice(report):
        blocks.append(f"{advice.title}\n{_paragraph(advice.summary)}")
        blocks.append(textwrap.indent(advice.code, "    "))
    return "\n\n".join(filter(None, blocks))
