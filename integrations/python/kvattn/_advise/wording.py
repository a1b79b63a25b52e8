"""A report in words and rows, for the terminal and the page alike."""

import json
import textwrap
from dataclasses import dataclass

from kvattn._advise.report import Choice, Report
from kvattn._advise.study import HARMLESS_DIVERGENCE
from kvattn._advise.units import show_bytes
from kvattn._formats import split_pair

HEADINGS = ("K/V", "Bytes/token", "Cache", "KL", "Same top token", "Perplexity", "Tokens/s")


def name_of(choice: Choice) -> str:
    return choice.formats if isinstance(choice.formats, str) else "per-layer plan"


def cells(choice: Choice) -> tuple[str, ...]:
    return (
        name_of(choice),
        f"{choice.token_bytes:,}",
        show_bytes(choice.context_bytes),
        f"{choice.quality.kl_divergence:.5f}",
        f"{choice.quality.top_token_agreement:.1%}",
        f"{choice.quality.perplexity:,.3f}",
        f"{choice.decode_tokens_per_second:.1f}",
    )


def rows(report: Report) -> list[Choice]:
    return sorted([*report.pairs, report.plan], key=lambda choice: -choice.context_bytes)


def method(report: Report) -> str:
    return (
        f"Quality is against an f16 cache, on {report.held_out_tokens:,} tokens of {report.text}, "
        f"at the ends of passages of {report.passage_tokens:,}. The plan was chosen on "
        f"{report.calibration_tokens:,} other tokens. Memory and decode speed ({report.device}) "
        f"are for one sequence of {report.context:,} tokens."
    )


def budget(report: Report) -> str:
    size = show_bytes(report.budget_bytes)
    if report.budget_was_given:
        return f"The budget is {size}."
    return (
        f"No --budget was given, so it is {size}: what the smallest pair takes whose KL divergence "
        f"is below {HARMLESS_DIVERGENCE}."
    )


def sensitive_layers(report: Report) -> str:
    parts = [(one.key, f"layer {one.layer}'s K") for one in report.layers]
    parts += [(one.value, f"layer {one.layer}'s V") for one in report.layers]
    total = sum(divergence for divergence, _ in parts) or 1.0
    worst = [f"{name} ({kl / total:.0%})" for kl, name in sorted(parts, reverse=True)[:5]]
    keys = sum(one.key for one in report.layers) / total
    return f"K causes {keys:.0%} of q4_0's divergence. The most sensitive are {', '.join(worst)}."


@dataclass(frozen=True)
class Advice:
    title: str
    summary: str
    code: str = ""


def _summary(choice: Choice) -> str:
    quality = choice.quality
    words = (
        f"{show_bytes(choice.context_bytes)}, KL {quality.kl_divergence:.5f}, and the same top "
        f"token {quality.top_token_agreement:.1%} of the time."
    )
    if quality.kl_divergence > 10 * HARMLESS_DIVERGENCE:
        words += " That harms the model; raise the budget or shorten the context."
    return words


def _python(report: Report, formats: str) -> str:
    return (
        "from kvattn.transformers import KVattnCache\n"
        "from transformers import AutoModelForCausalLM\n\n"
        f"name = {report.model!r}\n"
        'model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="kvattn")\n'
        f"formats = {formats}\n"
        "model.generate(**inputs, cache=KVattnCache(model.config, formats))"
    )


def _for_llama_cpp(report: Report) -> Advice:
    if report.llama_cpp is None:
        return Advice("llama.cpp", "None of its formats fits this model and this budget.")
    key, value = split_pair(name_of(report.llama_cpp))
    return Advice(
        f"llama.cpp: {key}/{value}",
        f"{_summary(report.llama_cpp)} This was measured without kvattn's rotation and key mean, "
        "since llama.cpp fills its own cache.",
        f"kvattn run -- llama-server -m MODEL.gguf -c {report.context} -fa on "
        f"-ctk {key} -ctv {value}",
    )


def advice(report: Report) -> list[Advice]:
    pair, plan = report.recommended_pair, report.plan
    listed = textwrap.fill(
        json.dumps(plan.formats)[1:-1], 88, initial_indent=" " * 4, subsequent_indent=" " * 4
    )
    verdict = ""
    if pair is not None and plan.quality.kl_divergence >= pair.quality.kl_divergence:
        verdict = " It did no better than the pair, so use that."
    found = [
        Advice("Per-layer plan", _summary(plan) + verdict, _python(report, f"[\n{listed},\n]")),
        _for_llama_cpp(report),
    ]
    if pair is None:
        return found
    code = _python(report, json.dumps(pair.formats))
    return [Advice(f"Recommended pair: {pair.formats}", _summary(pair), code), *found]
