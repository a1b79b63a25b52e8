"""The measurements, in their order, and the choices that follow from them."""

import itertools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

from kvattn import FORMATS
from kvattn._advise import AdviceError
from kvattn._advise.planning import least_divergent
from kvattn._advise.report import Choice, Report, Sensitivity
from kvattn._advise.subject import Formats, Judge, Subject
from kvattn._advise.text import Passages
from kvattn._advise.units import show_bytes
from kvattn._formats import split_pair

NAMES = ("f16", "q8_0", "q5_1", "q5_0", "q4_1", "iq4_nl", "q4_0", "turbo4", "turbo3", "turbo2")
# Keys are nearly always the more sensitive, so the mixed pairs spend more on them.
_MIXED_PAIRS = ("q8_0/q5_0", "q8_0/q4_0", "q8_0/turbo3", "q5_1/q4_0")
_PROBE = "q4_0"
_FINALISTS = 3
_SIDES = (0, 1)
HARMLESS_DIVERGENCE = 0.01

T = TypeVar("T")


def _pair(key: str, value: str) -> str:
    return f"{key}/{value}"


def _one_side(side: int, name: str) -> str:
    return _pair("f16", name) if side else _pair(name, "f16")


def _divergence(choice: Choice) -> float:
    return choice.quality.kl_divergence


def _progress(what: str, steps: Iterable[T]) -> Iterable[T]:
    return tqdm(list(steps), desc=f"{what:<22}", unit="run", mininterval=1)


class Sizes:
    """A cache's bytes at one context length."""

    def __init__(self, subject: Subject, context: int) -> None:
        self._layers = subject.layers
        self._held = {number: layer.tokens_held(context) for number, layer in self._layers.items()}

    def of_part(self, layer: int, side: int, name: str) -> int:
        return self._held[layer] * self._layers[layer].token_bytes(side, name)

    def _parts(self, formats: Formats) -> Iterable[tuple[int, int, str]]:
        for layer in self._layers:
            names = split_pair(formats if isinstance(formats, str) else formats[layer])
            yield from ((layer, side, names[side]) for side in _SIDES)

    def in_all(self, formats: Formats) -> int:
        return sum(self.of_part(*part) for part in self._parts(formats))

    def per_token(self, formats: Formats) -> int:
        return sum(
            self._layers[at].token_bytes(side, name) for at, side, name in self._parts(formats)
        )


@dataclass(frozen=True)
class Calibration:
    """A part's divergence is taken as its own with q4_0, times the format's ratio to q4_0."""

    probes: dict[tuple[int, int], float]
    """By layer and side."""
    ratios: dict[tuple[int, str], float]
    """By side and format."""

    def of_part(self, layer: int, side: int, name: str) -> float:
        return self.probes[layer, side] * self.ratios[side, name]

    def of_pair(self, pair: str) -> float:
        names = split_pair(pair)
        return sum(self.of_part(layer, side, names[side]) for layer, side in self.probes)


def calibrate(subject: Subject, judge: Judge) -> Calibration:
    probes = {}
    for layer, side in _progress("Sensitivity by layer", itertools.product(subject.layers, _SIDES)):
        formats = ["f16"] * subject.layer_count
        formats[layer] = _one_side(side, _PROBE)
        probes[layer, side] = judge.measure(formats).kl_divergence
    whole = {
        (side, name): judge.measure(_one_side(side, name)).kl_divergence
        for side, name in _progress("K and V by format", itertools.product(_SIDES, NAMES[1:]))
    }
    ratios = {
        (side, name): kl / max(whole[side, _PROBE], 1e-12) for (side, name), kl in whole.items()
    }
    return Calibration(probes, ratios | {(side, "f16"): 0.0 for side in _SIDES})


def make_plan(subject: Subject, sizes: Sizes, calibration: Calibration, budget: int) -> list[str]:
    parts = list(calibration.probes)
    options = [
        {name: (sizes.of_part(*part, name), calibration.of_part(*part, name)) for name in NAMES}
        for part in parts
    ]
    chosen = dict(zip(parts, least_divergent(options, budget), strict=True))
    return [
        _pair(*(chosen.get((layer, side), "f16") for side in _SIDES))
        for layer in range(subject.layer_count)
    ]


ALL_PAIRS = tuple(itertools.starmap(_pair, itertools.product(NAMES, NAMES)))


def _suits_llama_cpp(subject: Subject, pair: str) -> bool:
    """It has no turbo formats, and does not pad a head to whole blocks."""
    return all(
        not FORMATS[name].rotation_values and layer.sizes[side] % FORMATS[name].block_values == 0
        for side, name in enumerate(split_pair(pair))
        for layer in subject.layers.values()
    )


def _require_room(subject: Subject, sizes: Sizes, context: int, budget: int) -> None:
    parts = itertools.product(subject.layers, _SIDES)
    least = sum(min(sizes.of_part(*part, name) for name in NAMES) for part in parts)
    if budget < least:
        raise AdviceError(
            f"the budget is {show_bytes(budget)}, but {context:,} tokens take {show_bytes(least)} "
            "in the smallest format; raise it, or lower --context"
        )


def study(
    subject: Subject, passages: Passages, context: int, budget: int | None, names: tuple[str, str]
) -> Report:
    """`names` are those of the model and the text."""
    sizes = Sizes(subject, context)
    if budget is not None:
        _require_room(subject, sizes, context, budget)
    calibrator = Judge(subject, passages.calibration)
    calibration = calibrate(subject, calibrator)
    calibration_tokens = calibrator.scored_tokens
    del calibrator  # its predictions are large
    judge = Judge(subject, passages.held_out)

    def measure(formats: str | list[str], **options: bool) -> Choice:
        quality = judge.measure(formats, **options)
        speed = 1 / statistics.median(subject.decode_steps(formats, context))
        return Choice(formats, sizes.per_token(formats), sizes.in_all(formats), quality, speed)

    usual = (*map(_pair, NAMES, NAMES), *_MIXED_PAIRS)
    pairs = {pair: measure(pair) for pair in _progress("Pairs", usual)}
    harmless = (one for one in pairs.values() if _divergence(one) < HARMLESS_DIVERGENCE)
    limit = budget or min(one.context_bytes for one in harmless)

    fitting = sorted((p for p in ALL_PAIRS if sizes.in_all(p) <= limit), key=calibration.of_pair)
    unmeasured = [pair for pair in fitting[:_FINALISTS] if pair not in pairs]
    for_llama = [pair for pair in fitting if _suits_llama_cpp(subject, pair)][:_FINALISTS]
    plain = {"rotate": False, "key_mean": False}
    runs: list[tuple[str | list[str], dict[str, bool]]] = [
        (make_plan(subject, sizes, calibration, limit), {}),
        *((pair, {}) for pair in unmeasured),
        *((pair, plain) for pair in for_llama),
    ]
    plan, *others = (
        measure(one, **options) for one, options in _progress("Within the budget", runs)
    )
    pairs |= zip(unmeasured, others, strict=False)

    probes = calibration.probes
    within = (choice for choice in pairs.values() if choice.context_bytes <= limit)
    return Report(
        *names,
        device=str(subject.model.device),
        context=context,
        passage_tokens=passages.held_out.shape[1],
        held_out_tokens=judge.scored_tokens,
        calibration_tokens=calibration_tokens,
        budget_bytes=limit,
        budget_was_given=budget is not None,
        pairs=sorted(pairs.values(), key=lambda one: (-one.context_bytes, _divergence(one))),
        layers=[Sensitivity(at, probes[at, 0], probes[at, 1]) for at in subject.layers],
        recommended_pair=min(within, key=_divergence, default=None),
        plan=plan,
        llama_cpp=min(others[len(unmeasured) :], key=_divergence, default=None),
    )
