"""kvattn advise on GGUF files, through llama.cpp's programs and through llama-cpp-python."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from test_advise_llama_cpp import make_model

from kvattn._advise import AdviceError
from kvattn._advise.command import advise
from kvattn._advise.gguf import hosts, study, trials
from kvattn._advise.gguf.model import cache_size
from scripts import conda_forge, llama_cpp_python, models, texts

WITHOUT_PYTORCH = (
    "import sys; sys.modules.update(torch=None, transformers=None, matplotlib=None); "
    "from kvattn.__main__ import main; main()"
)


@pytest.fixture(scope="module")
def programs():
    return conda_forge.install_llama_cpp(conda_forge.BUILDS[-1])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One layer with a KV head of 64, under a name that a shell would misread."""
    folder = tmp_path_factory.mktemp("model")
    make_model(folder, 64)
    return (folder / "model.gguf").rename(folder / "it's a $(model).gguf")


def run(folder, *arguments, **variables):
    result = subprocess.run(
        (sys.executable, "-c", WITHOUT_PYTORCH, "advise", *map(str, arguments)),
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "kvattn-advice.json").read_text(encoding="utf-8")), result


def divergences(report):
    return {pair["formats"]: pair["quality"]["kl_divergence"] for pair in report["pairs"]}


@pytest.fixture(scope="module")
def usual(model, programs, tmp_path_factory):
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    return run(tmp_path_factory.mktemp("advice"), model, "--tokens", 512, PATH=path)


def test_it_ends_with_a_command_for_the_smallest_harmless_pair(usual, model):
    report, result = usual
    found = divergences(report)
    assert found["f16/f16"] == 0 < found["q8_0/q8_0"] < found["q5_0/q5_0"] < found["q4_0/q4_0"]
    assert report["has_exact_tokens"]
    assert report["held_out_tokens"] + report["recall_tokens"] == 255
    assert "6/6" in result.stderr

    def is_harmless(pair):
        kinds = ("kl_divergence_interval", "recall_kl_divergence_interval")
        return all(pair["quality"][kind][1] < 0.01 for kind in kinds)

    best = min(filter(is_harmless, report["pairs"]), key=lambda pair: pair["context_bytes"])
    assert report["recommended"] == best
    key, value = best["formats"].split("/")
    assert shlex.split(result.stdout.splitlines()[-1]) == [
        *("kvattn", "run", "--", "llama-server", "-m", str(model), "-c", "2048"),
        *("-fa", "on", "-ctk", key, "-ctv", value),
    ]


def test_it_measures_what_the_variable_asks_for(usual, model, programs, tmp_path):
    flags = ("--tokens", 512, "--llama-cpp", programs, "--budget", "200KiB")
    report, _ = run(tmp_path, model, *flags, KVATTN_EXACT_TOKENS="0")
    assert not report["has_exact_tokens"]
    assert report["command"].startswith(f"KVATTN_EXACT_TOKENS=0 kvattn run -- {programs}/llama-")
    assert divergences(report)["q4_0/q4_0"] > divergences(usual[0])["q4_0/q4_0"]
    assert report["recommended"]["context_bytes"] <= 200 << 10


@pytest.mark.current_host
def test_llama_cpp_python_agrees_with_the_programs(usual, model, tmp_path):
    flags = ("--tokens", 512, "--llama-cpp", "python")
    report, _ = run(tmp_path, model, *flags, PYTHONPATH=str(llama_cpp_python.install()))
    assert report["has_exact_tokens"]
    for pair in ("q5_0/q5_0", "q4_0/q4_0"):
        assert divergences(report)[pair] == pytest.approx(divergences(usual[0])[pair], rel=0.1)


def test_formats_that_llama_cpp_refuses_are_listed(programs, tmp_path):
    make_model(tmp_path, 80)
    report, result = run(tmp_path, "model.gguf", "--tokens", 512, "--llama-cpp", programs)
    assert report["recommended"]["formats"] == "f16/f16"
    assert len(report["refused"]) == 5
    assert "q4_0/q4_0 could not run" in result.stdout


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file: it begins with '<!DOCTYPE"),
        (lambda data: data[:3], "is cut short"),
        (lambda data: data[:12], "is cut short"),
        (lambda data: data[:2000], "is cut short"),
        (lambda data: data[:-1000], "is cut short"),
        (lambda data: data.replace(b"llama", b"later"), "unknown model architecture: 'later'"),
    ],
    ids=["empty", "page", "magic", "header", "keys", "weights", "architecture"],
)
def test_a_bad_file_is_refused_with_the_cause(model, programs, tmp_path, capsys, spoil, cause):
    (tmp_path / "bad").write_bytes(spoil(model.read_bytes()))
    flags = ("--llama-cpp", str(programs), "--output", str(tmp_path))
    assert advise([str(tmp_path / "bad"), *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "kvattn-advice.json").exists()


def test_other_mistakes_are_named(model, programs, tmp_path, capsys):
    (tmp_path / "short").write_text("Too few words.", encoding="utf-8")
    host = ("--llama-cpp", programs)
    for arguments, cause in (
        ((tmp_path / "missing.gguf",), "No such file"),
        ((model, "--llama-cpp", tmp_path), "there is no llama-perplexity at"),
        ((model, "--dtype", "float16"), "do not apply to a GGUF file"),
        ((model, *host, "--context", "4k"), "the model's limit is 2048"),
        ((model, *host, "--budget", "1KiB"), "raise it, or lower --context"),
        ((model, *host, "--text", tmp_path / "short"), "give a longer one"),
        ((models.minilm(), *host), "keeps no KV cache"),
    ):
        assert advise([*map(str, arguments), "--output", str(tmp_path)]) == 2
        assert cause in capsys.readouterr().err


def test_sizes_scale_to_the_context_but_a_ring_stays():
    load = (
        "print_info: n_ctx_train           = 8192\nprint_info: n_swa                 = 512\n"
        "llama_kv_cache_iswa: creating non-SWA KV cache, size = 2048 cells\n"
        "llama_kv_cache: size =    2.00 MiB (  2048 cells,   4 layers,  1/1 seqs)\n"
        "llama_kv_cache_iswa: creating     SWA KV cache, size = 768 cells\n"
        "llama_kv_cache: size =    3.00 MiB (   768 cells,  22 layers,  1/1 seqs)\n"
    )
    exact = "kvattn: attention runs on cpu; the first 4 tokens stay exact, in 1.5 MiB for each\n"
    size = cache_size(load + load + exact, 8000)
    assert (size.token_bytes, size.context_bytes) == (5120, 8192 * 1024 + 2560 * 4096 + (3 << 19))


@pytest.mark.parametrize("text", [texts.licence("GPL-3"), "".join(map(chr, range(0x4E00, 0x7000)))])
def test_a_trial_ends_in_quotes_from_its_first_third(text):
    first, second = trials.make_trials(text, lambda piece: len(piece) // 2, 1024, 2)
    assert first.text[:100] != second.text[:100]
    assert abs(first.prose_end - 768) < 20
    prose, quotes = first.text[: 2 * first.prose_end], first.text[2 * first.prose_end : 2 * 1024]
    assert text.startswith(prose)
    assert quotes not in text
    pieces = [quotes[i : i + 4] for i in range(0, len(quotes), 4)]
    assert np.mean([piece in prose[: 2 * 1024 // 3] for piece in pieces]) > 0.8


def test_divergence_is_that_of_its_definition():
    p, q = np.array([[0.5, 0.3, 0.2, 0]]), np.array([[0.2, 0.7, 0.1, 0]])
    with np.errstate(divide="ignore"):
        both = [hosts.Prediction(np.array([2]), np.float32(np.log(x) + 7), "") for x in (p, q)]
    expected = [(p[0, :3] * np.log(p[0, :3] / q[0, :3])).sum(), 0, -np.log(0.1), -np.log(0.2)]
    assert study.compare(*both)[:, 0] == pytest.approx(expected, rel=1e-5)


def test_predictions_that_were_cut_short_are_refused(tmp_path):
    header = b"_logits_" + np.array([8, 2, 1, *range(8)], np.int32).tobytes()
    (tmp_path / "logits").write_bytes(header + bytes(2 * 12))
    with pytest.raises(AdviceError, match="temporary folder full"):
        hosts.read_saved_logits(tmp_path / "logits")
