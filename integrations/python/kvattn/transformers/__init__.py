"""kvattn in Hugging Face's transformers.

`enable(model)` makes a model generate with it. Importing this also registers
`attn_implementation="kvattn"`, and `"kvattn_exact"`, which computes in float32 throughout.
"""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from kvattn.transformers import _hooks
from kvattn.transformers._attention import IMPLEMENTATIONS, attention_forward
from kvattn.transformers._cache import KVattnCache
from kvattn.transformers._enabling import disable, enable
from kvattn.transformers._masks import make_mask

__all__ = ["KVattnCache", "disable", "enable"]

for _name, _precision in IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, partial(attention_forward, _precision))
    AttentionMaskInterface.register(_name, make_mask)
_hooks.install()
