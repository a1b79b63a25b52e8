"""Runs one architecture on kvattn and on its own eager attention, and compares them."""

import io
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from tiny_models import config_of, randomise
from transformers.models.auto import modeling_auto

import kvattn.transformers
from kvattn.transformers import KVattnCache, _attending, enable

MAPPINGS = {
    "causal": (transformers.AutoModelForCausalLM, "CAUSAL_LM"),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, "SEQ_TO_SEQ_CAUSAL_LM"),
    "masked": (transformers.AutoModelForMaskedLM, "MASKED_LM"),
    "encoder": (transformers.AutoModelForTextEncoding, "TEXT_ENCODING"),
}
MODEL_CLASSES = {kind: auto for kind, (auto, _) in MAPPINGS.items()} | {
    "speech": transformers.AutoModelForSpeechSeq2Seq
}
# Recognisers with cross-attention, and the shape of what each hears.
SPEECH_INPUTS = {
    "canary": (40, 80),
    "cohere_asr": (40, 80),
    "moonshine": (16000,),
    "speech_to_text": (40, 80),
    "whisper": (80, 3000),
}
ARCHITECTURES = [
    f"{kind}/{model_type}"
    for kind, (_, name) in MAPPINGS.items()
    for model_type in getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES")
] + [f"speech/{model_type}" for model_type in SPEECH_INPUTS]
# In transformers, their own caches fail on a second turn.
CANNOT_CONTINUE = {"falcon_mamba", "mamba", "recurrent_gemma"}
# Decoders that do not generate from text alone, and so get a single call.
FURTHER_INPUTS = {
    "musicgen": {},
    "musicgen_melody": {},
    "xlstm": {"use_cache": False},
    "blt": {"use_cache": False},
    "voxtral_realtime": {"input_features": torch.linspace(-1, 1, 2 * 128 * 320).view(2, 128, 320)},
}
PROMPT = 280  # so that a ring drops a page
TOLERANCE = 1e-3


def build(architecture, implementation, **fields):
    kind, model_type = architecture.split("/")
    config = config_of(model_type)
    config.update(fields)
    if kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if architecture == "encoder/t5gemma":
        config.is_encoder_decoder = False
    create = MODEL_CLASSES[kind].from_config
    if model_type.startswith("musicgen"):  # the mapping's class takes only the decoder's config
        create = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._from_config
        config = config.decoder
        config.num_codebooks = 1
    torch.manual_seed(0)
    model = create(config, attn_implementation=implementation, dtype=torch.float32)
    randomise(model)
    return model.eval()


def reloaded(cache, config):
    stream = io.BytesIO()
    cache.save(stream)
    stream.seek(0)
    return KVattnCache.load(stream, config)


def _is_encoder(architecture):
    return architecture.startswith(("masked/", "encoder/"))


def _padded(tokens, side):
    ids = torch.randint(5, 100, (2, tokens), generator=torch.Generator().manual_seed(tokens))
    mask = torch.ones_like(ids)
    mask[1, slice(9) if side == "left" else slice(-9, None)] = 0
    return ids, mask


def _encoder_inputs(architecture, model):
    ids, mask = _padded(40, "right")
    if not architecture.startswith("speech"):
        return {"input_ids": ids, "attention_mask": mask}
    shape = SPEECH_INPUTS[model.config.model_type]
    sound = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    return {
        model.main_input_name: sound,
        "attention_mask": mask.repeat_interleave(shape[0] // 40, 1),
    }


def _generate(model, tokens, **inputs):
    """With fixed tokens, so that a near tie cannot part two runs."""
    return model.generate(
        **inputs,
        generation_config=transformers.GenerationConfig(
            max_new_tokens=tokens,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            pad_token_id=0,
            decoder_start_token_id=4,
            return_dict_in_generate=True,
            output_logits=True,
        ),
        logits_processor=[_Forced()],
    )


class _Forced(transformers.LogitsProcessor):
    def __call__(self, ids, scores):
        forced = torch.full_like(scores, -torch.inf)
        forced[:, 10 + ids.shape[1] % 80] = 0
        return forced


def run(architecture, model, is_enabled=False):
    """Hidden states of an encoder. Otherwise logits, through a prompt, tokens and a second turn.

    Our cache is saved and loaded between the turns.
    """
    model_type = architecture.split("/")[1]
    if _is_encoder(architecture) or model_type in FURTHER_INPUTS:
        ids, mask = _padded(40, "right")
        inputs = {"input_ids": ids, "attention_mask": mask} | FURTHER_INPUTS.get(model_type, {})
        if is_enabled and not _is_encoder(architecture):
            inputs["cache"] = KVattnCache(model.config, "f32")
        return model(**inputs)[0][:, :40][mask.bool()]
    if model.config.is_encoder_decoder:
        start = _padded(30, "left")[0].index_fill(1, torch.tensor(0), 4)
        inputs = _encoder_inputs(architecture, model) | {"decoder_input_ids": start}
        output = _generate(model, 3, **inputs)
        if is_enabled and model_type != "whisper":  # which gives no cache back
            assert isinstance(output.cache.self_attention_cache, KVattnCache)
        return torch.cat(output.logits)
    ids, mask = _padded(PROMPT, "left")
    first = _generate(model, 3, input_ids=ids, attention_mask=mask)
    ids = torch.cat([first.sequences, ids[:, -5:]], 1)
    mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - PROMPT), value=1)
    cache = None
    if model_type not in CANNOT_CONTINUE:
        cache = reloaded(first.cache, model.config) if is_enabled else first.cache
    second = _generate(model, 1, input_ids=ids, attention_mask=mask, cache=cache)
    return torch.cat(first.logits + second.logits)


def _refusal(error):
    """Raises it again, unless it comes from kvattn's checks of a model."""
    origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    if origin.parent != Path(kvattn.transformers.__file__).parent and "KVattnCache" not in str(
        error
    ):
        raise error
    return f"refused: {error}"


def _judge(expected, attempt):
    try:
        actual = attempt()
    except ValueError as error:
        return _refusal(error)
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    return "right" if error <= TOLERANCE else f"wrong by {error:.2g}"


@torch.no_grad()
def outcomes(architecture):
    """With the model's own cache, and then, if that uses kvattn, after `enable`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*kvattn")
        try:
            model = build(architecture, "kvattn_exact")
        except ValueError as error:
            return [_refusal(error)]
    eager = build(architecture, "eager")
    expected = run(architecture, eager)
    assert expected.isfinite().all()
    with mock.patch.object(_attending, "attention", wraps=_attending.attention) as calls:
        own = _judge(expected, lambda: run(architecture, model))
    if own == "right" and not calls.called:
        said = [str(one.message) for one in caught if "kvattn" in str(one.message)]
        return [f"refused: {said[0]}" if said else "no attention"]
    return [
        own,
        _judge(expected, lambda: run(architecture, enable(eager, "f32", precision="exact"), True)),
    ]
