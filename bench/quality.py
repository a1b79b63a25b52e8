"""How much each cache format changes a real model's predictions, on prose and on recall.

python -m bench.quality formats MODEL    some caches, against transformers' attention in f32
python -m bench.quality plot MODEL       the same, with llama.cpp's and transformers' own, as a plot
python -m bench.quality plan MODEL --advice FILE
                                         a plan from `kvattn advise`, against every smaller pair

A cache is named like kv4/kv3, q4_0,exact_tokens=0,rotate=0, llama.cpp:q4_0 or
transformers:hqq,nbits=4. The last needs `pip install hqq`.
"""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

from bench import quality_caches, quality_plot
from bench.quality_caches import Name, Result
from kvattn._advise import study, text, trials, wording
from kvattn._advise.judging import Judge
from kvattn._advise.report import Quality
from kvattn._advise.sizes import Sizes
from kvattn._advise.subject import Subject

OWN = ("q8_0", "f8_e4m3", "q4_0", "kv5", "kv4", "kv4/kv3", "kv3", "kv3/kv2", "kv2")
PEERS = (
    *(f"llama.cpp:{pair}" for pair in ("q8_0", "q8_0/q4_0", "q5_0", "q4_0")),
    "transformers:hqq,nbits=4,axis_key=1,axis_value=1",
)


def measure_all(
    subject: Subject, passages: torch.Tensor, names: Sequence[str], file: Path | None
) -> dict[str, Result]:
    """The file keeps each result as it comes, and what it has already is not measured again."""
    parsed = {name: Name.parse(name) for name in names}
    setting = {"model": subject.model.name_or_path, "passages": passages.tolist()}
    saved = json.loads(file.read_text("utf-8")) if file and file.exists() else dict(setting)
    if any(saved.get(key) != value for key, value in setting.items()):
        raise SystemExit(f"{file} has results for another model or other passages")
    results = saved.get("results", {})
    if missing := [name for name in names if name not in results]:
        judge = quality_caches.judge_against_f32(subject, passages)
        for name in tqdm(missing):
            result = quality_caches.measure(subject, judge, parsed[name], passages.shape[1])
            results[name] = dataclasses.asdict(result)
            if file:
                file.write_text(json.dumps(setting | {"results": results}), "utf-8")
    return {
        name: Result(results[name]["bytes_per_token"], Quality(**results[name]["quality"]))
        for name in names
    }


def tabulate_results(results: dict[str, Result]) -> str:
    rows = [
        (
            name,
            f"{result.bytes_per_token:,.0f}",
            wording.divergence(result.quality),
            wording.recall_divergence(result.quality),
            f"{result.quality.perplexity_change:+.2%}",
        )
        for name, result in results.items()
    ]
    headings = ("Cache", "Bytes per token", "KL, prose", "KL, recall", "Perplexity")
    return tabulate(rows, headings, "github", disable_numparse=True)


def compare_plan(subject: Subject, passages: torch.Tensor, advice: Path) -> str:
    judge = Judge(subject, passages)
    report = json.loads(text.read_text(advice))
    sizes = Sizes(subject.layers, report["context"])
    plan = report["plan"]["formats"]
    rivals = [pair for pair in study.ALL_PAIRS if sizes.in_all(pair) <= sizes.in_all(plan)]
    found = [
        (name, sizes.per_token(formats), judge.measure(formats))
        for name, formats in tqdm([("plan", plan), *zip(rivals, rivals, strict=True)])
    ]
    of_plan = found[0][2]
    rows = [
        (
            name,
            size,
            wording.divergence(quality),
            wording.recall_divergence(quality),
            wording.divergence_gap(quality, of_plan),
        )
        for name, size, quality in sorted(found, key=lambda one: one[2].overall)
    ]
    headings = ("K/V", "Bytes per sealed token", "KL, prose", "KL, recall", "Mean, from the plan's")
    return tabulate(rows, headings, "github")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("what", choices=("formats", "plot", "plan"))
    add("model")
    add("--caches", nargs="+", metavar="NAME")
    add("--advice", type=Path, default=Path("kvattn-advice.json"))
    add("--text", type=Path)
    add("--tokens", type=int, default=2048)
    add("--passages", type=int, default=2)
    add("--results", type=Path, help="a JSON file that keeps results, so that a run can resume")
    add("--output", type=Path, default=Path("quality.svg"), help="for the plot")
    options = parser.parse_args(arguments)
    if options.tokens < text.SHORTEST_PASSAGE:
        parser.error(f"--tokens must be at least {text.SHORTEST_PASSAGE}; fewer stay mostly exact")
    subject = Subject(options.model)
    words = text.read_text(options.text) if options.text else text.default_text()
    passages = trials.cut_passages(words, subject.tokenizer, options.tokens, options.passages)
    if options.what == "plan":
        print(compare_plan(subject, passages.held_out, options.advice))
        return
    names = options.caches or (OWN + PEERS if options.what == "plot" else OWN)
    results = measure_all(subject, passages.held_out, names, options.results)
    print(tabulate_results(results))
    if options.what == "plot":
        title = f"{options.model}, {passages.held_out.shape[1]:,} tokens"
        quality_plot.save(results, title, options.output)


if __name__ == "__main__":
    main()
