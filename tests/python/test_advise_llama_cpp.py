"""What kvattn advise predicts for llama.cpp, against llama.cpp itself on small random models."""

import subprocess

import numpy as np
import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from kvattn._advise import llama_cpp, study
from kvattn._advise.judging import Judge
from kvattn._advise.sizes import LayerShape
from kvattn._advise.subject import Subject
from kvattn._advise.trials import make_trial
from scripts import conda_forge, plugin, texts
from scripts.models.checkpoint import Checkpoint
from scripts.models.smollm import write_smollm

TOKENS = 256
VOCABULARY = [*sorted(ByteLevel.alphabet()), "th", "<s>"]


class InMemory(Checkpoint):
    def __init__(self, model):
        self.repository, self._model = "random", model
        self.config = model.config.to_dict() | model.config.rope_parameters
        ids = {token: number for number, token in enumerate(VOCABULARY)}
        self.tokenizer = {"model": {"vocab": ids, "merges": ["t h"]}, "added_tokens": []}
        self.tokenizer_config = {"bos_token": "<s>", "eos_token": "<s>", "chat_template": "-"}

    def weights(self):
        return ((name, values.numpy()) for name, values in self._model.state_dict().items())


def make_model(folder, head_size):
    """Writes it for transformers and as GGUF. Its weights are exact in both."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=2 * head_size,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=head_size**-0.5,
    )
    model = transformers.LlamaForCausalLM(config).half().float()
    attention = model.model.layers[0].self_attn
    # Real models have a few loud channels, which is why rotation matters.
    attention.k_proj.weight.data[3] *= 8
    attention.v_proj.weight.data[5] *= 8
    model.save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    write_smollm(InMemory(model), folder / "model.gguf")
    (folder / "text").write_text(texts.licence("GPL-3")[: 4 * TOKENS], encoding="utf-8")
    return Subject(str(folder))


def run_host(folder, pair):
    key, value = pair.split("/")
    program = conda_forge.install_llama_cpp(conda_forge.BUILDS[-1]) / "llama-perplexity"
    task = ("-m", "model.gguf", "-f", "text", "-c", TOKENS, "-b", TOKENS, "--chunks", 1)
    flags = ("-t", 1, "-fa", "on", "-ctk", key, "-ctv", value, "--save-all-logits", "saved")
    return subprocess.run(
        plugin.STOCK.command(program, *task, *flags),
        cwd=folder,
        env=plugin.STOCK.environment(),
        capture_output=True,
        errors="replace",
    )


def host_predictions(folder, pair):
    """The tokens, and the log-probabilities for their second half."""
    result = run_host(folder, pair)
    assert result.returncode == 0, result.stderr
    data = (folder / "saved").read_bytes()
    header = len("_logits_") + 3 * 4
    tokens = np.frombuffer(data, "i4", TOKENS, header)
    row = [("scale", "f4", 1), ("least", "f4", 1), ("codes", "u2", len(VOCABULARY))]
    rows = np.frombuffer(data, row, offset=header + tokens.nbytes)
    predictions = torch.tensor(rows["least"] + rows["scale"] * rows["codes"]).log_softmax(-1)
    return torch.tensor(tokens).long(), predictions


def divergence(expected, actual):
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


# 96 is not rotated. From 128 up, K's rotation is wider than V's; 192 takes three of 64.
@pytest.mark.parametrize(
    ("head_size", "pair"),
    [
        (64, "q4_0/q4_0"),
        (96, "q4_0/q4_1"),
        (128, "q4_1/q4_0"),
        (192, "q4_0/f16"),
        (256, "iq4_nl/q5_0"),
    ],
)
def test_the_prediction_is_what_the_host_does(tmp_path, head_size, pair):
    subject = make_model(tmp_path, head_size)
    tokens, with_f16 = host_predictions(tmp_path, "f16/f16")
    _, with_pair = host_predictions(tmp_path, pair)
    real = divergence(with_f16, with_pair)

    predicted = study.measure_in_llama_cpp(subject, Judge(subject, tokens[None]), pair)
    assert predicted.kl_divergence == pytest.approx(real, rel=0.1)
    # The errors are not only as large but the same, which they are under no other rotation.
    ours, _ = subject.predict(make_trial(tokens), llama_cpp.Cache(subject.model.config, pair))
    assert divergence(with_pair, ours) < 0.05 * real


def test_formats_that_the_host_refuses_are_not_offered(tmp_path):
    subject = make_model(tmp_path, 80)
    runs = [run_host(tmp_path, pair) for pair in ("f16/f16", "q8_0/f16", "f16/q8_0")]
    assert [run.returncode == 0 for run in runs] == [True, False, False]
    assert [llama_cpp.names_for(subject, side) for side in (0, 1)] == [["f16"], ["f16"]]


def test_sizes_count_the_cells_that_llama_server_allocates():
    full, windowed = (LayerShape(1, (64, 64), window) for window in (None, 512))
    assert llama_cpp.tokens_held({0: full, 1: windowed}, 8000) == {0: 8192, 1: 2560}
    assert llama_cpp.tokens_held({0: full, 1: windowed}, 1000) == {0: 1024, 1: 1024}
    assert llama_cpp.tokens_held({0: windowed}, 8000) == {0: 8192}
    # It has no exact tokens and no means.
    assert llama_cpp.Sizes({0: full}, 1000).in_all("q8_0/q4_0") == 1024 * (68 + 36)
