"""kvattn advise, on a small model with one layer whose keys are made sensitive."""

import io
import itertools
import json
import os
import subprocess
import sys
from argparse import ArgumentTypeError
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from bench import quality
from kvattn import CACHE_FORMATS
from kvattn._advise import page, planning, units
from kvattn._advise.command import advise
from kvattn.transformers import enable
from scripts import texts

ODD_NAME = 'my <img src=x> "model\'s" & co'
BUDGET = 480 * 1024


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("advise") / ODD_NAME
    tokenizer = transformers.ByT5Tokenizer()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=1024,
        initializer_range=0.05,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[1].self_attn.q_proj.weight.data *= 30
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def finished(folder):
    source = folder.parent / "<b>text.txt"
    source.write_text(texts.licence("GPL-3"), encoding="utf-8-sig", newline="\r\n")
    options = ("--text", source, "--context", "1k", "--tokens", "256", "--budget", str(BUDGET))
    result = subprocess.run(
        [Path(sys.executable).with_name("kvattn"), "advise", folder, *options],
        cwd=folder.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def report(folder, finished):
    return json.loads((folder.parent / "kvattn-advice.json").read_text())


def test_it_finds_the_sensitive_layer_and_spends_the_budget_there(report):
    assert max(report["layers"], key=lambda layer: layer["key"])["layer"] == 1
    plan, pair = report["plan"], report["recommended_pair"]
    key_bits = [CACHE_FORMATS[pair.partition("/")[0]].bits_per_value for pair in plan["formats"]]
    assert key_bits[1] > key_bits[2]
    assert max(plan["context_bytes"], pair["context_bytes"]) <= BUDGET
    for field in ("kl_divergence", "recall_kl_divergence"):
        assert plan["quality"][field] < pair["quality"][field]
    assert report["recommended"] == plan


def test_passages_that_would_stay_exact_are_lengthened(report, finished):
    assert report["passage_tokens"] == 512
    assert "Passages will have 512 tokens" in finished.stderr


def test_each_pair_has_its_figures(report, finished):
    pairs = {pair["formats"]: pair for pair in report["pairs"]}
    for field in ("kl_divergence", "recall_kl_divergence"):
        found = [pairs[f"{n}/{n}"]["quality"][field] for n in ("f16", "q8_0", "kv4", "kv2")]
        assert 0 == found[0] < found[1] < found[2] < found[3]
    # Each page has a mean of 64 keys in f16, which is a byte for each of its tokens.
    assert pairs["q8_0/q4_0"]["token_bytes"] == 3 * (68 + 36 + 1)
    assert all(name in finished.stdout for name in pairs)
    key, value = report["llama_cpp"]["formats"].split("/")
    assert f"-c 1024 -fa on -ctk {key} -ctv {value}" in finished.stdout
    assert report["llama_cpp"]["context_bytes"] <= BUDGET
    assert "Sensitivity by layer" in finished.stderr


def test_each_figure_has_an_interval_wherever_it_is_shown(folder, report, finished):
    plan = report["plan"]
    figures = [
        *((plan["quality"], name) for name in ("kl_divergence", "top_token_agreement")),
        *((plan["quality"], name) for name in ("perplexity", "perplexity_change")),
        *((report["layers"][1], name) for name in ("key", "value")),
        (plan["quality"], "recall_kl_divergence"),
        (report, "key_share"),
    ]
    for fields, name in figures:
        low, high = fields[f"{name}_interval"]
        assert low < fields[name] < high, name
    low, high = plan["decode_tokens_per_second_interval"]
    assert low <= plan["decode_tokens_per_second"] <= high

    kl, (_, high) = plan["quality"]["kl_divergence"], plan["quality"]["kl_divergence_interval"]
    shown = f"{kl:.5f} ±{high - kl:.5f}"
    row = next(line for line in finished.stdout.splitlines() if line.startswith("per-layer plan"))
    assert shown in row
    assert row.count("±") == 5
    assert f"<td>{shown}</td>" in (folder.parent / "kvattn-advice.html").read_text("utf-8")


def test_enable_takes_the_file_that_it_wrote(folder, report):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    enable(model, folder.parent / "kvattn-advice.json")
    ids = torch.ones(1, 4, dtype=torch.long)
    cache = model.generate(ids, max_new_tokens=1, return_dict_in_generate=True).cache
    assert cache.token_bytes == report["recommended"]["token_bytes"]


def test_the_printed_python_runs_and_takes_the_stated_bytes(report, finished):
    lines = finished.stdout.partition("Recommended:")[2].partition("llama.cpp")[0].splitlines()
    code = "\n".join(line[4:] for line in lines if line.startswith("    "))
    scope = {"inputs": {"input_ids": torch.ones(1, 4, dtype=torch.long), "max_new_tokens": 1}}
    exec(code, scope)
    cache = scope["model"].generate(**scope["inputs"], return_dict_in_generate=True).cache
    cache.reset()
    with torch.no_grad():
        for ids in torch.ones(32, 1, 32, dtype=torch.long):
            scope["model"](ids, cache=cache)
    assert cache.token_bytes == report["plan"]["token_bytes"]
    # The rest is spare pages, which a layer needs while it seals.
    assert 0.7 < cache.used_bytes / report["plan"]["context_bytes"] <= 1


def test_the_benchmark_ranks_the_plan_above_every_smaller_pair(folder, finished, capsys):
    advice = str(folder.parent / "kvattn-advice.json")
    quality.main(["plan", str(folder), "--advice", advice, "--tokens", "512", "--passages", "1"])
    ranked = [line.split()[1] for line in capsys.readouterr().out.splitlines()[2:]]
    assert ranked[0] == "plan"
    assert "kv2/kv2" in ranked
    assert "f16/f16" not in ranked


def test_the_page_stands_alone_and_keeps_names_as_text(folder, finished):
    tags, words = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            words.append(data)

    Reader().feed((folder.parent / "kvattn-advice.html").read_text())
    sources = [found[name] for _, found in tags for name in ("src", "href") if name in found]
    assert [source[:19] for source in sources] == ["data:image/svg+xml;"] * 2
    assert "b" not in dict(tags)
    assert ODD_NAME in "".join(words)
    assert "<b>text.txt" in "".join(words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "1k"], "in the smallest format"),
        (["--context", "2k"], "the model's limit is 1024"),
        (["--text", "missing.txt"], "cannot read missing.txt"),
        (["--text", os.devnull], "give a longer one"),
        (["--text", sys.executable], "is not UTF-8"),
        (["--output", "missing/report"], "there is no folder missing"),
        (["--device", "abacus"], "cannot use the device"),
    ],
)
def test_mistakes_end_it_early(folder, arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert advise([str(folder), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_least_run_without_a_budget_on_an_ascii_terminal(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    options = ("--context", "64", "--passages", "1", "--output", str(tmp_path))
    assert advise([str(folder), *options]) == 0
    sys.stdout.seek(0)
    assert "No --budget was given" in sys.stdout.read()
    # With no budget, whatever is offered is harmless beyond its noise.
    report = json.loads((tmp_path / "kvattn-advice.json").read_text())
    for name in ("recommended", "recommended_pair", "llama_cpp"):
        for field in ("kl_divergence_interval", "recall_kl_divergence_interval"):
            assert report[name]["quality"][field][1] < 0.01
    # Such a short context is all exact, which must not make a format look lossless.
    lossless = [one["formats"] for one in report["pairs"] if not one["quality"]["kl_divergence"]]
    assert lossless == ["f16/f16"]


def test_the_measurements_outlive_a_page_that_fails(folder, monkeypatch, tmp_path):
    def fail(report):
        raise MemoryError

    monkeypatch.setattr(page, "render", fail)
    options = ("--context", "64", "--passages", "1", "--output", str(tmp_path))
    assert advise([str(folder), *options]) == 2
    assert json.loads((tmp_path / "kvattn-advice.json").read_text())["recommended"]["formats"]


def test_quantities_as_people_type_them():
    assert [units.parse_count(x) for x in ("32k", "32K", "4,096", "1m")] == [
        32768,
        32768,
        4096,
        2**20,
    ]
    sizes = [units.parse_bytes(x) for x in ("2GiB", "2 gib", "2G", "2GB", "0.5MiB")]
    assert sizes == [2**31, 2**31, 2**31, 2 * 10**9, 2**19]
    for wrong in ("", "-1", "0", "2 gigs", "1,5GiB"):
        with pytest.raises(ArgumentTypeError, match="such as"):
            units.parse_bytes(wrong)


def test_the_plan_is_the_best_of_all_that_fit():
    random = np.random.default_rng(0)
    parts = [
        {name: (int(random.integers(1, 9)), random.random()) for name in "abcd"} for _ in range(5)
    ]

    def totals(names):
        return np.sum([part[name] for part, name in zip(parts, names, strict=True)], axis=0)

    every = [totals(names) for names in itertools.product("abcd", repeat=5)]
    for budget in range(int(min(size for size, _ in every)), 40):
        size, loss = totals(planning.least_divergent(parts, budget))
        assert size <= budget
        assert loss == pytest.approx(min(other for bytes_, other in every if bytes_ <= budget))
