"""Arguments in, and files and text out."""

import argparse
import dataclasses
import io
import json
import os
import sys
from pathlib import Path

from kvattn._advise import AdviceError
from kvattn._advise.units import parse_bytes, parse_count

_USUAL_CONTEXT = 8192
_USUAL_PASSAGE = 2048
_LEAST_TOKENS = 64
_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kvattn advise", description="Measure which cache formats a Hugging Face model can take."
    )
    add = parser.add_argument
    add("model", help="its name on Hugging Face, or its folder")
    add(
        "--text",
        type=Path,
        metavar="FILE",
        help="UTF-8 text like your own use (default: Python's reference)",
    )
    add(
        "--context",
        type=parse_count,
        metavar="N",
        help="tokens that the cache must hold, such as 32k (default: 8k, or the model's limit)",
    )
    add("--budget", type=parse_bytes, metavar="SIZE", help="memory for the cache, such as 2GiB")
    add(
        "--tokens",
        type=parse_count,
        metavar="N",
        help="in each passage that is measured, at least 512 (default: 2k, or the context)",
    )
    add(
        "--passages",
        type=parse_count,
        default=2,
        metavar="N",
        help="how many judge the formats; half as many others choose the plan (default: 2)",
    )
    add("--device", default="cpu", help="as PyTorch names it (default: cpu)")
    add(
        "--dtype",
        type=str.lower,
        choices=("float32", "float16", "bfloat16"),
        default="float32",
        help="of the weights (default: float32)",
    )
    add(
        "--output",
        default="kvattn-advice",
        metavar="PREFIX",
        help="writes PREFIX.json and PREFIX.html (default: kvattn-advice)",
    )
    add("--json", action="store_true", help="print the JSON in place of the table")
    return parser


def _output_paths(prefix: str) -> tuple[Path, Path]:
    """Checked at the start, since the measurements take minutes."""
    stem = os.path.expanduser(prefix)  # noqa: PTH111 (Path would drop a final slash)
    if Path(stem).is_dir() or stem.endswith(os.sep):
        stem = str(Path(stem) / "kvattn-advice")
    stem = stem.removesuffix(".html").removesuffix(".json")
    paths = Path(f"{stem}.json"), Path(f"{stem}.html")
    for path in paths:
        if not path.parent.is_dir():
            raise AdviceError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise AdviceError(f"cannot write {path}; choose another --output")
    return paths


def _lengths(
    options: argparse.Namespace, longest: int | None, shortest_passage: int
) -> tuple[int, int]:
    context = options.context or min(_USUAL_CONTEXT, longest or _USUAL_CONTEXT)
    tokens = options.tokens or min(_USUAL_PASSAGE, context)
    for flag, length in (("--context", context), ("--tokens", tokens)):
        if length < _LEAST_TOKENS:
            raise AdviceError(f"{flag} is {length}; it must be at least {_LEAST_TOKENS}")
        if longest is not None and length > longest:
            raise AdviceError(f"{flag} is {length}, but the model's limit is {longest}")
    least = min(shortest_passage, longest or shortest_passage)
    if options.tokens and tokens < least:
        print(f"Passages will have {least} tokens, since fewer stay mostly exact.", file=sys.stderr)
    return context, max(tokens, least)


def _run(options: argparse.Namespace) -> None:
    json_path, page_path = _output_paths(options.output)
    try:
        from kvattn._advise import page, study, subject, terminal, text
    except ModuleNotFoundError as error:
        raise AdviceError(
            f"advise needs {error.name}; install kvattn with its [advise] extra"
        ) from None

    words = text.read_text(options.text) if options.text else text.default_text()
    names = (options.model, options.text.name if options.text else text.DEFAULT_TEXT_NAME)
    model = subject.Subject(options.model, options.device, options.dtype)
    context, tokens = _lengths(options, model.longest_context, text.SHORTEST_PASSAGE)
    passages = text.cut_passages(words, model.tokenizer, tokens, options.passages)
    report = study.study(model, passages, context, options.budget, names)

    as_json = json.dumps(dataclasses.asdict(report), indent=2)
    json_path.write_text(as_json + "\n", encoding="utf-8")
    page_path.write_text(page.render(report), encoding="utf-8", errors="replace")
    # A terminal may lack "±", or a character of a name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    print(as_json if options.json else "\n" + terminal.render(report))
    print(f"\nWrote {json_path} and {page_path}", file=sys.stderr)


def advise(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    try:
        _run(options)
    # The library refuses a model's shape or its values with a ValueError.
    except (AdviceError, MemoryError, OSError, ValueError) as error:
        print(f"kvattn: {str(error) or 'out of memory'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
