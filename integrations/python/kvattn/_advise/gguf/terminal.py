"""A report on a GGUF file as plain text, which ends with the command to paste."""

from kvattn._advise import terminal, wording
from kvattn._advise.choosing import HARMLESS_DIVERGENCE
from kvattn._advise.gguf.study import Report
from kvattn._advise.text import STEP_TOKENS


def _method(report: Report) -> str:
    exact = (
        "with kvattn's exact tokens, which only layers on the CPU have"
        if report.has_exact_tokens
        else "without kvattn's exact tokens, which only quantized layers on the CPU have"
    )
    return (
        f"This was measured in {report.host}, {exact}. Quality is against an f16 cache, in "
        f"passages of {report.passage_tokens:,} tokens of {report.text}, read {STEP_TOKENS} at a "
        f"time. Prose is {report.held_out_tokens:,} tokens, and recall is "
        f"{report.recall_tokens:,} of shuffled quotes from far back. Divergence grows with a "
        f"passage's length. The cache is llama-server's for {report.context:,} tokens. "
        "± covers a 95% confidence interval, which more --passages narrow."
    )


def _recommendation(report: Report) -> str:
    best = report.recommended
    reason = (
        "the best in the budget"
        if report.budget_was_given
        else f"the smallest whose two divergences are clearly below {HARMLESS_DIVERGENCE}"
    )
    return f"Recommended: {best.formats}, {reason}. {wording.summary(best)}"


def render(report: Report) -> str:
    rows = [
        (*wording.quality_cells(one), wording.verdict(report.recommended, report.budget_bytes, one))
        for one in report.pairs
    ]
    refusals = [f"{pair} could not run: {reason}" for pair, reason in report.refused.items()]
    return "\n\n".join(
        [
            terminal.printable(report.model),
            terminal.table(rows, (*wording.QUALITY_HEADINGS, "Verdict")),
            *map(terminal.paragraph, (*refusals, _method(report), _recommendation(report))),
            terminal.printable(report.command),
        ]
    )
