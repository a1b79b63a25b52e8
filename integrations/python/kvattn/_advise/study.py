"""The measurements, in their order, and the choices that follow from them."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from kvattn._advise import AdviceError, intervals, llama_cpp
from kvattn._advise.choosing import HARMLESS_DIVERGENCE, best_within, smallest_harmless
from kvattn._advise.intervals import Interval
from kvattn._advise.judging import Judge
from kvattn._advise.planning import least_divergent
from kvattn._advise.report import Choice, Quality, Report, Sensitivity
from kvattn._advise.sizes import Sizes
from kvattn._advise.subject import Subject
from kvattn._advise.trials import Passages
from kvattn._advise.units import show_bytes
from kvattn._formats import split_pair

# Each further name costs runs, and the other formats have a kv format of about their size.
NAMES = ("f16", "q8_0", "q4_0", "kv5", "kv4", "kv3", "kv2")
# Keys are nearly always the more sensitive, so the mixed pairs spend more on them.
_MIXED_PAIRS = ("q8_0/q4_0", "kv4/kv3", "kv3/kv2")
_PROBE = "q4_0"
_FINALISTS = 3
_SIDES = (0, 1)

T = TypeVar("T")


def _pair(key: str, value: str) -> str:
    return f"{key}/{value}"


def _one_side(side: int, name: str) -> str:
    return _pair("f16", name) if side else _pair(name, "f16")


def _progress(what: str, steps: Iterable[T]) -> Iterable[T]:
    return tqdm(steps, desc=f"{what:<22}", unit="run", mininterval=1)


@dataclass(frozen=True)
class Calibration:
    """A part's divergence is taken as its own with q4_0, times the format's ratio to q4_0."""

    probes: dict[tuple[int, int], Quality]
    """By layer and side."""
    ratios: dict[tuple[int, str], float]
    """By side and format."""

    def of_layer(self, layer: int, pair: str) -> float:
        sides = enumerate(split_pair(pair))
        return sum(
            self.probes[layer, side].overall * self.ratios[side, name] for side, name in sides
        )

    def of_pair(self, pair: str) -> float:
        return sum(self.of_layer(layer, pair) for layer, side in self.probes if side == 0)

    def sensitivity(self, layer: int) -> Sensitivity:
        key, value = (self.probes[layer, side] for side in _SIDES)
        return Sensitivity(
            layer, key.overall, key.overall_interval, value.overall, value.overall_interval
        )

    def key_share(self) -> tuple[float, Interval]:
        by_block = np.zeros((len(_SIDES), intervals.BLOCKS))
        for (_, side), quality in self.probes.items():
            by_block[side] += quality.overall_by_block
        return intervals.share_of(by_block[0], by_block.sum(axis=0))


def calibrate(subject: Subject, judge: Judge) -> Calibration:
    probes = {}
    parts = list(itertools.product(subject.layers, _SIDES))
    for layer, side in _progress("Sensitivity by layer", parts):
        formats = ["f16"] * subject.layer_count
        formats[layer] = _one_side(side, _PROBE)
        probes[layer, side] = judge.measure(formats)
    sides = list(itertools.product(_SIDES, NAMES[1:]))
    whole = {
        (side, name): judge.measure(_one_side(side, name)).overall
        for side, name in _progress("K and V by format", sides)
    }
    ratios = {
        (side, name): kl / max(whole[side, _PROBE], 1e-12) for (side, name), kl in whole.items()
    }
    return Calibration(probes, ratios | {(side, "f16"): 0.0 for side in _SIDES})


ALL_PAIRS = tuple(itertools.starmap(_pair, itertools.product(NAMES, NAMES)))


def make_plan(subject: Subject, sizes: Sizes, calibration: Calibration, budget: int) -> list[str]:
    # By pair, since a layer has exact tokens on both sides if either has a block format.
    options = [
        {pair: (sizes.of_layer(at, pair), calibration.of_layer(at, pair)) for pair in ALL_PAIRS}
        for at in subject.layers
    ]
    chosen = dict(zip(subject.layers, least_divergent(options, budget), strict=True))
    return [chosen.get(layer, "f16/f16") for layer in range(subject.layer_count)]


def measure_in_llama_cpp(subject: Subject, judge: Judge, pair: str) -> Quality:
    return judge.measure_cache(lambda: llama_cpp.Cache(subject.model.config, pair))


def _calibrate_llama_cpp(subject: Subject, judge: Judge) -> dict[str, float]:
    """The expected divergence of each pair that it accepts.

    kvattn's own calibration would mislead here, since its exact tokens and key means can hide a
    fragile K.
    """
    names = [llama_cpp.names_for(subject, side) for side in _SIDES]
    parts = [(side, name) for side in _SIDES for name in names[side] if name != "f16"]
    alone = {
        part: measure_in_llama_cpp(subject, judge, _one_side(*part)).overall
        for part in _progress("K and V in llama.cpp", parts)
    }
    return {
        _pair(*pair): sum(alone.get(part, 0.0) for part in enumerate(pair))
        for pair in itertools.product(*names)
    }


def finalists(
    expected: Mapping[str, float],
    size_of: Callable[[str], int],
    measure: Callable[[str], Choice],
    budget: int | None,
) -> Iterator[Choice]:
    """Measures the pairs that are expected to do best.

    Without a budget, it goes up in size until one proves harmless, as f16 at last must.
    """
    if budget is not None:
        fitting = (pair for pair in expected if size_of(pair) <= budget)
        yield from map(measure, sorted(fitting, key=expected.__getitem__)[:_FINALISTS])
        return
    found: list[Choice] = []
    to_beat = HARMLESS_DIVERGENCE
    for pair in sorted(expected, key=lambda pair: (size_of(pair), expected[pair])):
        if expected[pair] < to_beat or pair == "f16/f16":
            to_beat = expected[pair]
            found.append(measure(pair))
            yield found[-1]
            if smallest_harmless(found):
                return


def _require_room(subject: Subject, sizes: Sizes, context: int, budget: int) -> None:
    least = sum(min(sizes.of_layer(at, pair) for pair in ALL_PAIRS) for at in subject.layers)
    if budget < least:
        raise AdviceError(
            f"the budget is {show_bytes(budget)}, but {context:,} tokens take {show_bytes(least)} "
            "in the smallest format; raise it, or lower --context"
        )


def study(
    subject: Subject, passages: Passages, context: int, budget: int | None, names: tuple[str, str]
) -> Report:
    """`names` are those of the model and the text."""
    sizes = Sizes(subject.layers, context)
    if budget is not None:
        _require_room(subject, sizes, context, budget)
    calibrator = Judge(subject, passages.calibration, brief=True)
    calibration = calibrate(subject, calibrator)
    expected_in_llama_cpp = _calibrate_llama_cpp(subject, calibrator)
    calibration_tokens = calibrator.prose_tokens + calibrator.recall_tokens
    del calibrator  # its predictions are large
    judge = Judge(subject, passages.held_out)
    host_sizes = llama_cpp.Sizes(subject.layers, context)

    def choice(formats: str | list[str], sizes: Sizes, quality: Quality, **options: int) -> Choice:
        rates = [1 / seconds for seconds in subject.decode_steps(formats, context, **options)]
        speed = statistics.median(rates), intervals.of_median(rates)
        return Choice(formats, sizes.per_token(formats), sizes.in_all(formats), quality, *speed)

    @functools.cache
    def measure(pair: str) -> Choice:
        return choice(pair, sizes, judge.measure(pair))

    def measure_for_llama_cpp(pair: str) -> Choice:
        return choice(pair, host_sizes, measure_in_llama_cpp(subject, judge, pair), exact_tokens=0)

    def best(choices: list[Choice]) -> Choice | None:
        return smallest_harmless(choices) if budget is None else best_within(choices, budget)

    usual = (*map(_pair, NAMES, NAMES), *_MIXED_PAIRS)
    pairs = [measure(pair) for pair in _progress("Pairs", usual)]
    expected = {pair: calibration.of_pair(pair) for pair in ALL_PAIRS}
    found = _progress("Finalists", finalists(expected, sizes.in_all, measure, budget))
    pairs += [one for one in found if one.formats not in usual]
    found = finalists(expected_in_llama_cpp, host_sizes.in_all, measure_for_llama_cpp, budget)
    for_llama_cpp = best(list(_progress("Finalists in llama.cpp", found)))

    pair = best(pairs)
    limit = budget or (pair or measure("f16/f16")).context_bytes
    formats = make_plan(subject, sizes, calibration, limit)
    plan = choice(formats, sizes, judge.measure(formats))
    recommended = best_within([*pairs, plan], limit) or plan
    key_share, key_share_interval = calibration.key_share()
    return Report(
        *names,
        device=str(subject.model.device),
        context=context,
        passage_tokens=passages.held_out.shape[1],
        held_out_tokens=judge.prose_tokens,
        recall_tokens=judge.recall_tokens,
        calibration_tokens=calibration_tokens,
        budget_bytes=limit,
        budget_was_given=budget is not None,
        pairs=sorted(pairs, key=lambda one: (-one.context_bytes, one.quality.overall)),
        layers=[calibration.sensitivity(layer) for layer in subject.layers],
        key_share=key_share,
        key_share_interval=key_share_interval,
        recommended=recommended,
        recommended_pair=pair if recommended is plan else recommended,
        plan=plan,
        llama_cpp=for_llama_cpp,
    )
