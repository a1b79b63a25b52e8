"""Whether a model will use kvattn. transformers accepts a registered name even if it will not."""

import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from kvattn.transformers._attention import IMPLEMENTATIONS


def _names_in_source(model_class: type) -> dict[str, Any]:
    """Those of the modules that define it and its bases, short of transformers' common ones."""
    bases = [base for base in model_class.__mro__ if not issubclass(PreTrainedModel, base)]
    modules = [sys.modules[base.__module__] for base in bases if base.__module__ in sys.modules]
    return {name: member for module in modules for name, member in vars(module).items()}


def _has_only_own_attention(names: dict[str, Any]) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(
        "Attention" in name and isinstance(member, type) and issubclass(member, torch.nn.Module)
        for name, member in names.items()
    )


def transformers_classes(model_class: type) -> list[type]:
    """Those of transformers' models that its source names. Their methods are known to us."""
    return [
        member
        for member in _names_in_source(model_class).values()
        if isinstance(member, type) and member.__module__.startswith("transformers.models.")
    ]


def _has_other_parts(model: PreTrainedModel) -> bool:
    """Whether it holds other models, or is being built within one, which only the stack shows."""
    if any(getattr(kind, "model_type", "auto") for kind in model.config.sub_configs.values()):
        return True
    builders = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return any(isinstance(one, PreTrainedModel) and one is not model for one in builders)


def choose_attention(original: Callable[..., str], model: Any, /, *args: Any, **kwargs: Any) -> str:
    """Refuses a model that cannot use kvattn at all, and names the parts of one that partly can."""
    name = original(model, *args, **kwargs)
    if name not in IMPLEMENTATIONS:
        return name
    names = _names_in_source(type(model))
    cause = f"{type(model).__name__} has attention of its own, which kvattn cannot replace"
    # Some layers are picked from a table by the implementation's name.
    tables = [member for key, member in names.items() if key.endswith("_ATTENTION_CLASSES")]
    if _has_only_own_attention(names):
        if not _has_other_parts(model):
            raise ValueError(f"{cause}; leave out attn_implementation")
        name = "eager"
    elif not tables:
        return name
    for table in tables:
        table.setdefault(name, table["eager"])
    warnings.warn(f"{cause}, so kvattn is not in use in that part of the model", stacklevel=1)
    return name
