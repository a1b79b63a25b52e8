"""A report in words and rows, for the terminal and the page alike."""

import json
import textwrap
from dataclasses import dataclass

from kvattn._advise.choosing import HARMLESS_DIVERGENCE, excess, is_clearly_worse
from kvattn._advise.intervals import Interval
from kvattn._advise.report import Choice, Measured, Quality, Report
from kvattn._advise.text import STEP_TOKENS
from kvattn._advise.units import show_bytes
from kvattn._formats import split_pair

QUALITY_HEADINGS = (
    "K/V",
    "Bytes/token",
    "Cache",
    "KL, prose",
    "KL, recall",
    "Same top",
    "Perplexity",
)
HEADINGS = (*QUALITY_HEADINGS, "Tokens/s", "Verdict")
NOISE = (
    "± covers a 95% confidence interval. More --passages narrow those of quality, and speed's "
    "holds only on an idle machine. A verdict compares the mean of the two KLs with the "
    "recommended choice's on the same tokens, which can tell two apart even if their intervals "
    "overlap."
)


def name_of(choice: Measured) -> str:
    return choice.formats if isinstance(choice.formats, str) else "per-layer plan"


def _with_margin(value: float, interval: Interval, style: str) -> str:
    """The margin is the interval's longer side."""
    margin = max(value - interval[0], interval[1] - value)
    return f"{value:{style}} ±{margin:{style.removeprefix('+')}}"


def divergence(quality: Quality) -> str:
    return _with_margin(quality.kl_divergence, quality.kl_divergence_interval, ".5f")


def recall_divergence(quality: Quality) -> str:
    return _with_margin(quality.recall_kl_divergence, quality.recall_kl_divergence_interval, ".5f")


def _agreement(choice: Measured) -> str:
    quality = choice.quality
    return _with_margin(quality.top_token_agreement, quality.top_token_agreement_interval, ".1%")


def verdict(recommended: Measured, budget_bytes: int, choice: Measured) -> str:
    if choice == recommended:
        return "recommended"
    if choice.context_bytes > budget_bytes:
        return "too large"
    return "worse" if is_clearly_worse(choice, recommended) else "within noise"


def quality_cells(choice: Measured) -> tuple[str, ...]:
    quality = choice.quality
    return (
        name_of(choice),
        f"{choice.token_bytes:,}",
        show_bytes(choice.context_bytes),
        divergence(quality),
        recall_divergence(quality),
        _agreement(choice),
        _with_margin(quality.perplexity_change, quality.perplexity_change_interval, "+.1%"),
    )


def cells(report: Report, choice: Choice) -> tuple[str, ...]:
    return (
        *quality_cells(choice),
        _with_margin(
            choice.decode_tokens_per_second, choice.decode_tokens_per_second_interval, ".1f"
        ),
        verdict(report.recommended, report.budget_bytes, choice),
    )


def rows(report: Report) -> list[Choice]:
    return sorted([*report.pairs, report.plan], key=lambda choice: -choice.context_bytes)


def method(report: Report) -> str:
    f16 = next(pair.quality for pair in report.pairs if pair.formats == "f16/f16")
    perplexity = _with_margin(f16.perplexity, f16.perplexity_interval, ",.2f")
    return (
        f"Quality is against an f16 cache (perplexity {perplexity}), in passages of "
        f"{report.passage_tokens:,} tokens of {report.text}, read {STEP_TOKENS} at a time. Prose "
        f"is {report.held_out_tokens:,} tokens at their ends, and recall is "
        f"{report.recall_tokens:,} of shuffled quotes from their starts. Divergence grows with a "
        f"passage's length. The plan was chosen on {report.calibration_tokens:,} other tokens. "
        f"Memory and decode speed ({report.device}) are for one sequence of {report.context:,} "
        "tokens. Bytes/token is for a sealed token; the cache has exact ones and statistics too."
    )


def budget(report: Report) -> str:
    size = show_bytes(report.budget_bytes)
    if report.budget_was_given:
        return f"The budget is {size}."
    return (
        f"No --budget was given, so it is {size}: what the smallest pair takes whose KL divergence "
        f"is clearly below {HARMLESS_DIVERGENCE} on both prose and recall. The flags for "
        "llama.cpp meet the same bound."
    )


def sensitive_layers(report: Report) -> str:
    parts = [(one.key, one.key_interval, f"layer {one.layer}'s K") for one in report.layers]
    parts += [(one.value, one.value_interval, f"layer {one.layer}'s V") for one in report.layers]
    worst = (
        f"{name} ({_with_margin(kl, interval, '.5f')})"
        for kl, interval, name in sorted(parts, reverse=True)[:5]
    )
    keys = _with_margin(report.key_share, report.key_share_interval, ".0%")
    return f"K causes {keys} of q4_0's divergence. The most came from {', '.join(worst)}."


@dataclass(frozen=True)
class Advice:
    title: str
    summary: str
    code: str = ""


def summary(choice: Measured) -> str:
    words = (
        f"{show_bytes(choice.context_bytes)}, KL {divergence(choice.quality)} on prose and "
        f"{recall_divergence(choice.quality)} on recall, and the same top token "
        f"{_agreement(choice)} of the time."
    )
    if (
        max(choice.quality.kl_divergence, choice.quality.recall_kl_divergence)
        > 10 * HARMLESS_DIVERGENCE
    ):
        words += " That harms the model; raise the budget or shorten the context."
    return words


def divergence_gap(one: Quality, two: Quality) -> str:
    return _with_margin(one.overall - two.overall, excess(one, two), "+.5f")


def _comparison(choice: Choice, recommended: Choice) -> str:
    gap = divergence_gap(choice.quality, recommended.quality)
    meaning = "so it is worse" if is_clearly_worse(choice, recommended) else "which is within noise"
    return f"Its mean KL is {gap} from the recommended choice's, {meaning}."


def _python(report: Report, choice: Choice) -> str:
    formats = json.dumps(choice.formats)
    if not isinstance(choice.formats, str):
        formats = f"[\n{textwrap.indent(textwrap.fill(formats[1:-1], 84), ' ' * 4)},\n]"
    return (
        "from kvattn.transformers import enable\n"
        "from transformers import AutoModelForCausalLM\n\n"
        f"name = {report.model!r}\n"
        "model = AutoModelForCausalLM.from_pretrained(name)\n"
        f"formats = {formats}\n"
        "enable(model, formats)\n"
        "model.generate(**inputs)"
    )


def _for_llama_cpp(report: Report) -> Advice:
    if report.llama_cpp is None:
        return Advice(
            "llama.cpp",
            "Nothing that is imitated here fits this model and this budget; try its GGUF file.",
        )
    key, value = split_pair(name_of(report.llama_cpp))
    return Advice(
        f"llama.cpp: {key}/{value}",
        f"{summary(report.llama_cpp)} llama.cpp fills its own cache, so this was measured with "
        "its rotation, and without kvattn's exact tokens and key means. On the CPU the plug-in "
        "keeps exact tokens, and so loses less; give advise the GGUF file to measure that. Builds "
        "from before April 2026 do not rotate, and lose more.",
        f"kvattn run -- llama-server -m MODEL.gguf -c {report.context} -fa on "
        f"-ctk {key} -ctv {value}",
    )


def advice(report: Report) -> list[Advice]:
    """The recommendation, its runner-up of the other kind, and llama.cpp's flags."""
    best, pair, plan = report.recommended, report.recommended_pair, report.plan
    found = [Advice(f"Recommended: {name_of(best)}", summary(best), _python(report, best))]
    if best != plan:
        found.append(Advice("Per-layer plan", f"{summary(plan)} {_comparison(plan, best)}"))
    elif pair is not None:
        title = f"If all layers must be alike: {pair.formats}"
        found.append(Advice(title, f"{summary(pair)} {_comparison(pair, best)}"))
    return [*found, _for_llama_cpp(report)]
