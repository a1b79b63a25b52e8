"""How much each cache format changes a real model's predictions.

python -m bench.quality formats MODEL    each format, with and without rotation and key mean
python -m bench.quality plan MODEL --advice FILE
                                         a plan from `kvattn advise`, against every smaller pair
"""

import argparse
import json
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

from kvattn._advise import study, text, wording
from kvattn._advise.subject import Judge, Subject

OPTIONS = {
    "Plain": {"rotate": False, "key_mean": False},
    "Rotation": {"rotate": True, "key_mean": False},
    "Key mean": {"rotate": False, "key_mean": True},
    "Both": {"rotate": True, "key_mean": True},
}


def own_perplexity(subject: Subject, passages: torch.Tensor, scored: int) -> float:
    """With transformers' attention, and no cache."""
    subject.model.set_attn_implementation("sdpa")
    with torch.inference_mode():
        losses = [
            torch.nn.functional.cross_entropy(
                subject.model(row[None, :-1], logits_to_keep=scored).logits[0], row[-scored:]
            )
            for row in passages
        ]
    subject.model.set_attn_implementation("kvattn")
    return torch.stack(losses).mean().exp().item()


def compare_formats(subject: Subject, passages: torch.Tensor) -> str:
    judge = Judge(subject, passages)
    baseline = own_perplexity(subject, passages, judge.scored_tokens // len(passages))
    sizes = study.Sizes(subject, passages.shape[1])
    rows = []
    for name in tqdm(study.NAMES[1:]):
        found = [judge.measure(name, **options) for options in OPTIONS.values()]
        divergences = (f"{quality.kl_divergence:#.2g}" for quality in found)
        change = found[-1].perplexity / baseline - 1
        rows.append((name, f"{sizes.per_token(name):,}", *divergences, f"{change:+.2%}"))
    headings = ("Format", "Bytes per token", *OPTIONS, f"Perplexity, from {baseline:.3f}")
    return tabulate(rows, headings, "github", disable_numparse=True)


def compare_plan(subject: Subject, passages: torch.Tensor, advice: Path) -> str:
    judge = Judge(subject, passages)
    sizes = study.Sizes(subject, passages.shape[1])
    plan = json.loads(text.read_text(advice))["plan"]["formats"]
    rivals = [pair for pair in study.ALL_PAIRS if sizes.in_all(pair) <= sizes.in_all(plan)]
    found = [
        (name, sizes.per_token(formats), judge.measure(formats))
        for name, formats in tqdm([("plan", plan), *zip(rivals, rivals, strict=True)])
    ]
    of_plan = found[0][2]
    rows = [
        (name, size, wording.divergence(quality), wording.divergence_gap(quality, of_plan))
        for name, size, quality in sorted(found, key=lambda one: one[2].kl_divergence)
    ]
    return tabulate(rows, ("K/V", "Bytes per token", "KL", "From the plan's"), "github")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=("formats", "plan"))
    parser.add_argument("model")
    parser.add_argument("--advice", type=Path, default=Path("kvattn-advice.json"))
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    subject = Subject(options.model)
    words = text.read_text(options.text) if options.text else text.default_text()
    passages = text.cut_passages(words, subject.tokenizer, options.tokens, 2).held_out
    if options.what == "formats":
        print(compare_formats(subject, passages))
    else:
        print(compare_plan(subject, passages, options.advice))


if __name__ == "__main__":
    main()
