"""Arguments in, and files and text out."""

import argparse
import dataclasses
import io
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvattn import _inherited
from kvattn._advise import AdviceError, text
from kvattn._advise.units import parse_bytes, parse_count

_USUAL_CONTEXT = 8192
_USUAL_PASSAGE = 2048
_LEAST_TOKENS = 64
_INTERRUPTED = 130

_Render = Callable[[Any], str]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kvattn advise", description="Measure which cache formats a model can take."
    )
    add = parser.add_argument
    add("model", help="a GGUF file, a name on Hugging Face, or a folder")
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
        metavar="N",
        help="how many judge the formats (default: 1 for a GGUF file, or else 2)",
    )
    parser.add_argument_group("for a GGUF file").add_argument(
        "--llama-cpp",
        metavar="PATH",
        help="llama-perplexity or its folder, or `python` for llama-cpp-python (default: the "
        "llama-perplexity on PATH, or else llama-cpp-python)",
    )
    in_pytorch = parser.add_argument_group("for any other model").add_argument
    in_pytorch("--device", help="as PyTorch names it (default: cpu)")
    in_pytorch(
        "--dtype",
        type=str.lower,
        choices=("float32", "float16", "bfloat16"),
        help="of the weights (default: float32)",
    )
    add(
        "--output",
        default="kvattn-advice",
        metavar="PREFIX",
        help="writes PREFIX.json and, unless the model is a GGUF file, PREFIX.html (default: "
        "kvattn-advice)",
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


def _lengths(options: argparse.Namespace, longest: int | None) -> tuple[int, int]:
    context = options.context or min(_USUAL_CONTEXT, longest or _USUAL_CONTEXT)
    tokens = options.tokens or min(_USUAL_PASSAGE, context)
    for flag, length in (("--context", context), ("--tokens", tokens)):
        if length < _LEAST_TOKENS:
            raise AdviceError(f"{flag} is {length}; it must be at least {_LEAST_TOKENS}")
        if longest is not None and length > longest:
            raise AdviceError(f"{flag} is {length}, but the model's limit is {longest}")
    least = min(text.SHORTEST_PASSAGE, longest or text.SHORTEST_PASSAGE)
    if options.tokens and tokens < least:
        print(f"Passages will have {least} tokens, since fewer stay mostly exact.", file=sys.stderr)
    return context, max(tokens, least)


@contextmanager
def _from_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise AdviceError(
            f"advise needs {error.name}; install kvattn with its [{name}] extra"
        ) from None


def _read_text(options: argparse.Namespace) -> tuple[str, str]:
    """With its name."""
    if options.text:
        return text.read_text(options.text), options.text.name
    return text.default_text(), text.DEFAULT_TEXT_NAME


def _study_gguf(options: argparse.Namespace) -> tuple[Any, _Render, None]:
    """Gives the report, and what renders it for the terminal. It has no page."""
    with _from_extra("gguf"):
        from kvattn._advise.gguf import hosts, model, study, terminal, trials

    if options.device or options.dtype:
        raise AdviceError("--device and --dtype are for PyTorch, and do not apply to a GGUF file")
    path = Path(options.model).expanduser().absolute()
    model.require_gguf(path)
    _inherited.restore_processors()
    words, text_name = _read_text(options)
    with tempfile.TemporaryDirectory(prefix="kvattn-") as scratch:
        host = hosts.find_host(options.llama_cpp, path, Path(scratch))
        print(f"Loading the model in {host.name}", file=sys.stderr)
        longest, log = model.load(host)
        context, tokens = _lengths(options, longest)
        study.require_room(log, context, options.budget)
        passages = trials.make_trials(words, host.count_tokens, tokens, options.passages or 1)
        report = study.study(host, passages, context, options.budget, text_name)
    return report, terminal.render, None


def _study_in_pytorch(options: argparse.Namespace) -> tuple[Any, _Render, _Render]:
    """Gives the report, and what renders it for the terminal and as a page."""
    with _from_extra("advise"):
        from kvattn._advise import page, study, subject, terminal, trials

    if options.llama_cpp:
        raise AdviceError(f"--llama-cpp is for a GGUF file, and {options.model} is none")
    words, text_name = _read_text(options)
    model = subject.Subject(options.model, options.device or "cpu", options.dtype or "float32")
    context, tokens = _lengths(options, model.longest_context)
    passages = trials.cut_passages(words, model.tokenizer, tokens, options.passages or 2)
    report = study.study(model, passages, context, options.budget, (options.model, text_name))
    return report, terminal.render, page.render


def _run(options: argparse.Namespace) -> None:
    json_path, page_path = _output_paths(options.output)
    path = Path(options.model).expanduser()
    is_gguf = path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())
    report, summary, page = (_study_gguf if is_gguf else _study_in_pytorch)(options)

    # First, so that minutes of measurements outlive a failure to show them.
    as_json = json.dumps(dataclasses.asdict(report), indent=2)
    json_path.write_text(as_json + "\n", encoding="utf-8")
    if page is not None:
        page_path.write_text(page(report), encoding="utf-8", errors="replace")
    print(f"Wrote {json_path}" + (f" and {page_path}" if page else ""), file=sys.stderr)
    # A terminal may lack "±", or a character of a name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    print(as_json if options.json else "\n" + summary(report))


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
