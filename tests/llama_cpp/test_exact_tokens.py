"""Exact tokens beside the host's cache: which cells are read exact, and what that gains."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import conda_forge, llama_cpp_python, plugin, texts

SCENARIOS = (
    "formats",
    "changed_cells",
    "rejected_draft",
    "long_prompt_beside_others",
    "shared_prefix",
    "streams",
    "sliding_window",
    "abandoned_sequences",
    "layers_that_share_a_cache",
    "streams_that_take_turns",
    "row_beyond_f16",
)


def play(build, library, scenario, rows="dense", tokens="8"):
    launcher = plugin.kvattn_run(build, KVATTN_EXACT_TOKENS=tokens, KVATTN_PRECISION="exact")
    script = Path(__file__).with_name("cached_graph.py")
    return subprocess.run(
        launcher.command(Path(sys.executable), script, library, scenario, rows),
        env=launcher.environment(),
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_just_the_right_cells_are_exact(build, ggml_library, scenario):
    result = play(build, ggml_library, scenario)
    assert result.returncode == 0, result.stderr
    assert plugin.complaints_in(result.stderr) == []


@pytest.mark.current_host
@pytest.mark.parametrize("rows", ["dense", "listed"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_just_the_right_cells_are_exact_in_the_current_ggml(build, scenario, rows):
    library = llama_cpp_python.install() / "llama_cpp" / "lib" / "libggml.so"
    result = play(build, library, scenario, rows)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("tokens", ["0", "7", "9"])
def test_the_variable_sets_their_number(build, ggml_library, tokens):
    result = play(build, ggml_library, "formats", tokens=tokens)
    assert "Not equal to tolerance" in result.stderr
    assert ("stay exact" in result.stderr) == (tokens != "0")


@pytest.mark.parametrize("tokens", ["-1", "many", "65537"])
def test_a_bad_number_is_named(build, ggml_library, tokens):
    log = play(build, ggml_library, "formats", tokens=tokens).stderr
    assert (
        f"KVATTN_EXACT_TOKENS is '{tokens}'; choose from 0, which turns them off, to 65536" in log
    )


@pytest.mark.parametrize("llama_build", conda_forge.BUILDS[-1:], indirect=True, ids="b{}".format)
def test_q4_0_diverges_five_times_less(run_llama, kvattn_run, smollm2, tmp_path):
    (tmp_path / "text").write_text(texts.licence("GPL-3"), encoding="utf-8")
    task = ("-m", smollm2, "-f", tmp_path / "text", "-c", 512, "--chunks", 1, "-ub", 32, "-b", 32)
    task += ("-fa", "on", "--kl-divergence-base", tmp_path / "logits")
    run_llama(plugin.STOCK, "llama-perplexity", *task)

    def divergence(launcher):
        flags = ("-ctk", "q4_0", "-ctv", "q4_0", "--kl-divergence")
        result = run_llama(launcher, "llama-perplexity", *task, *flags)
        return float(re.search(r"Mean +KLD: +(\S+)", result.stdout)[1]), result.stderr

    (ours, log), (theirs, _) = divergence(kvattn_run), divergence(plugin.STOCK)
    print(f"\ndivergence {ours}, without the plug-in {theirs}")
    assert 5 * ours < theirs
    # 30 layers of 132 slots, each with 384 values in f16 and in q4_0.
    assert "the first 4 and latest 128 tokens stay exact, in 3.9 MiB for each sequence" in log
